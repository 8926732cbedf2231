//! Writes a step as the words that [`meta`] describes.

use crate::attend::MOST_SPLITS;
use crate::kernels::{
    attention::split::{SHORT, spans},
    meta::{self, band, pick, row, segment},
    sample::{BANNED, SLICE},
};
use fulmar_core::{PAGE, Phase, Pick, Segment, Slots, Step, TENTATIVE, Token, sampling::noise_key};
use std::ops::Range;

/// Everything about a step that its launches depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    pub phase: Phase,
    pub drafts: bool,
    /// Only what follows the picks.
    pub upkeep: bool,
    pub rows: usize,
    pub picks: usize,
    pub bands: usize,
    /// The most rows in a band.
    pub band_rows: usize,
    /// Whether every segment is one row.
    pub single: bool,
    /// At least the spans of the longest sequence, until that passes the most splits there can be.
    pub spans: usize,
    /// With recurrent layers, the segments and at least the rows that they apply; otherwise 0.
    pub segments: usize,
    pub applied: usize,
    /// With recurrent layers, whether each segment decodes one row and applies no other.
    pub plain: bool,
}

fn token_word(token: Token) -> u32 {
    match token {
        Token::Known(id) => id,
        Token::Picked(index) => row::PICKED + index as u32,
    }
}

/// The positions of each of a segment's bands.
fn cut(segment: &Segment, phase: Phase, rows: usize) -> impl Iterator<Item = Range<usize>> {
    let middle =
        if phase == Phase::Decode { SHORT.clamp(segment.start, segment.end()) } else { segment.start };
    let bands = move |part: Range<usize>| {
        part.clone().step_by(rows).map(move |start| start..part.end.min(start + rows))
    };
    [segment.start..middle, middle..segment.end()].into_iter().flat_map(bands)
}

/// `band_rows` is the most rows that attention takes at once.
pub fn encode(step: &Step, band_rows: usize, vocabulary: usize, words: &mut Vec<u32>) -> Extent {
    let (rows, picks) = (step.rows(), step.picks().count());
    let single = rows == step.segments.len();
    let band_rows = if single && step.phase == Phase::Decode { 1 } else { band_rows };
    let bands: usize = step.segments.iter().map(|segment| cut(segment, step.phase, band_rows).count()).sum();
    let rows_at = meta::HEADER + bands * band::WORDS;
    let picks_at = rows_at + rows * row::WORDS;
    words.clear();
    words.resize(picks_at + picks * pick::WORDS, 0);
    for (field, value) in
        [(meta::ROWS, rows), (meta::PICKS, picks), (meta::ROWS_AT, rows_at), (meta::PICKS_AT, picks_at)]
    {
        words[field] = value as u32;
    }

    let (mut first_row, mut band_at, mut pick_at) = (0, meta::HEADER, picks_at);
    for segment in &step.segments {
        let table = words.len();
        words.extend(
            (0..segment.end().div_ceil(PAGE))
                .flat_map(|page| segment.pages.iter().map(move |pool| pool[page])),
        );
        let mut set = |at: usize, fields: &[(usize, usize)]| {
            fields.iter().for_each(|&(field, value)| words[at + field] = value as u32)
        };
        for (index, &token) in segment.tokens.iter().enumerate() {
            let (position, dropped) = (segment.start + index, segment.dropped);
            let fields = [
                (row::TOKEN, token_word(token) as usize),
                (row::POSITION, position),
                (row::DROPPED, dropped),
                (row::TABLE, table),
            ];
            set(rows_at + (first_row + index) * row::WORDS, &fields);
        }
        for band in cut(segment, step.phase, band_rows) {
            let (row, last) = (first_row + band.start - segment.start, band.end - 1);
            set(band_at, &[(band::FIRST_ROW, row), (band::ROWS, band.len()), (band::POSITION, band.start)]);
            set(band_at, &[(band::DROPPED, segment.dropped), (band::TABLE, table)]);
            set(band_at, &[(band::LAST, last), (band::END, segment.end() - 1)]);
            band_at += band::WORDS;
        }
        for pick in &segment.picks {
            words[pick_at + pick::ROW] = (first_row + pick.row) as u32;
            encode_pick(pick, segment.tokens[pick.row], vocabulary, pick_at, words);
            pick_at += pick::WORDS;
        }
        first_row += segment.tokens.len();
    }
    // Workgroups start in order, so the longest go first.
    let listed = words[meta::HEADER..rows_at].as_chunks_mut::<{ band::WORDS }>().0;
    listed.sort_unstable_by_key(|band| std::cmp::Reverse(band[band::POSITION]));

    let spans = step.segments.iter().map(|segment| spans(segment.end())).max().unwrap_or(1);
    Extent {
        phase: step.phase,
        drafts: step.drafts,
        upkeep: false,
        rows,
        picks,
        bands,
        band_rows,
        single,
        spans: spans.next_power_of_two().min(MOST_SPLITS),
        segments: 0,
        applied: 0,
        plain: false,
    }
}

/// Adds what recurrent layers need to an encoded step.
pub fn encode_slots(step: &Step, extent: &mut Extent, words: &mut Vec<u32>) {
    words[meta::SEGMENTS_AT] = words.len() as u32;
    let (mut first_row, mut applied) = (0, Vec::new());
    for own in &step.segments {
        let (Slots { from, accepted, to, tentative }, rows, at) = (own.slots, own.tokens.len(), words.len());
        words.resize(at + segment::WORDS, 0);
        for (field, value) in [
            (segment::FIRST_ROW, first_row as u32),
            (segment::ROWS, rows as u32),
            (segment::FROM, if own.start == 0 { segment::FRESH } else { from }),
            (segment::ACCEPTED, accepted as u32),
            (segment::TO, to),
            (segment::TENTATIVE, tentative as u32),
            (segment::FIRST_APPLIED, applied.len() as u32),
            (segment::SETTLED, (own.start + own.dropped - accepted) as u32),
        ] {
            words[at + field] = value;
        }
        first_row += rows;
        applied.resize(applied.len() + accepted + rows, at as u32);
    }
    extent.segments = step.segments.len();
    extent.plain = step.phase == Phase::Decode && applied.len() == extent.segments;
    // A bound, so that one recording serves however many rows were accepted.
    extent.applied = extent.rows + if applied.len() > extent.rows { TENTATIVE * extent.segments } else { 0 };
    words[meta::APPLIED_AT] = words.len() as u32;
    words.push(applied.len() as u32);
    words.extend(applied);
}

fn encode_pick(pick: &Pick, token: Token, vocabulary: usize, at: usize, words: &mut Vec<u32>) {
    let sampling = pick.sampling;
    for (field, value) in [
        // Kernels divide by the temperature, and some flush subnormal numbers.
        (pick::TEMPERATURE, if sampling.temperature < 1e-20 { 0.0 } else { sampling.temperature.min(1e20) }),
        (pick::TOP_P, sampling.top_p),
        (pick::MIN_P, sampling.min_p),
        (pick::REPETITION, sampling.repetition_penalty),
        (pick::PRESENCE, sampling.presence_penalty),
        (pick::FREQUENCY, sampling.frequency_penalty),
    ] {
        words[at + field] = value.to_bits();
    }
    words[at + pick::TOP_K] = if (sampling.top_k as usize) < vocabulary { sampling.top_k } else { 0 };
    words[at + pick::KEY..][..2].copy_from_slice(&noise_key(pick));

    (words[at + pick::BIAS], words[at + pick::BIAS + 1]) = (words.len() as u32, pick.bias.len() as u32);
    words.extend(pick.bias.iter().flat_map(|&(token, bias)| [token, bias.max(BANNED).to_bits()]));
    if sampling.has_penalties() {
        (words[at + pick::SEEN], words[at + pick::SEEN + 1]) = (words.len() as u32, pick.seen.len() as u32);
        words.extend_from_slice(bytemuck::cast_slice(&pick.seen));
        words[at + pick::OWN] = if matches!(token, Token::Picked(_)) { token_word(token) } else { 0 };
    }
    if let Some(allowed) = &pick.allowed {
        words[at + pick::ALLOWED] = words.len() as u32;
        let end = words.len() + vocabulary.next_multiple_of(SLICE) / 32;
        words.extend_from_slice(allowed);
        words.resize(end, 0);
    }
}
