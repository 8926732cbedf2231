//! SentencePiece's merging, as GGUF and `.calm` files describe it: scores instead of a merge list.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;

use super::{Kind, Vocabulary};

pub(crate) struct Scored {
    /// Each token's id and rank; a lower rank merges first, and equal scores share one.
    pieces: HashMap<Vec<u8>, (u32, u32)>,
    /// By pair of bytes, whether any token has them side by side.
    joins: Vec<bool>,
    /// What stands in for each byte of a character that the vocabulary lacks.
    fallback: [Option<u32>; 256],
    adds_space: bool,
}

/// A stretch of the text. Symbols are indexed by the byte they start at, so `end` is also the next one.
#[derive(Clone, Copy, Default)]
struct Symbol {
    previous: usize,
    /// Zero where no symbol starts.
    end: usize,
}

impl Scored {
    pub fn new(vocabulary: &Vocabulary, scores: &[f32]) -> Self {
        let mut pieces = HashMap::with_capacity(scores.len());
        let mut fallback = [vocabulary.named.get("unk_token").copied(); 256];
        let mut joins = vec![false; 1 << 16];
        // Backwards, so that the lowest id wins among duplicates.
        for (id, (token, &score)) in vocabulary.tokens.iter().zip(scores).enumerate().rev() {
            match (token.kind, &token.bytes[..]) {
                (Kind::Byte, &[byte]) => fallback[byte as usize] = Some(id as u32),
                (Kind::Normal | Kind::Added, bytes) => {
                    pieces.insert(bytes.to_vec(), (id as u32, rank(score)));
                    bytes.windows(2).for_each(|pair| joins[pair_index(pair)] = true);
                }
                _ => {}
            }
        }
        Self { pieces, joins, fallback, adds_space: vocabulary.adds_space }
    }

    /// No merge crosses a place that no token spans, so the words between such places are merged apart,
    /// and each only once.
    pub fn encode(&self, text: &str, ids: &mut Vec<u32>) {
        let text = if self.adds_space { format!(" {text}") } else { text.to_owned() };
        let parts =
            |&at: &usize| text.is_char_boundary(at) && !self.joins[pair_index(&text.as_bytes()[at - 1..])];
        let (mut known, mut start) = (HashMap::<&str, Range<usize>>::new(), 0);
        for end in (1..text.len()).filter(parts).chain([text.len()]) {
            match known.entry(&text[start..end]) {
                Entry::Occupied(word) => ids.extend_from_within(word.get().clone()),
                Entry::Vacant(word) => {
                    let first = ids.len();
                    self.merge(word.key(), ids);
                    word.insert(first..ids.len());
                }
            }
            start = end;
        }
    }

    fn merge(&self, text: &str, ids: &mut Vec<u32>) {
        let bytes = text.as_bytes();
        let mut symbols = self.characters(text);
        // A candidate is (rank, start, end); it is stale once no two symbols span exactly that.
        let mut queue = BinaryHeap::new();
        let candidate = |symbols: &[Symbol], start: usize| {
            let end = symbols.get(symbols[start].end)?.end;
            self.pieces.get(&bytes[start..end]).map(|&(_, rank)| Reverse((rank, start, end)))
        };
        queue.extend(
            (0..bytes.len()).filter(|&at| symbols[at].end > 0).filter_map(|at| candidate(&symbols, at)),
        );
        while let Some(Reverse((_, start, end))) = queue.pop() {
            let middle = symbols[start].end;
            if middle == 0 || symbols.get(middle).is_none_or(|right| right.end != end) {
                continue;
            }
            (symbols[start].end, symbols[middle].end) = (end, 0);
            if let Some(next) = symbols.get_mut(end) {
                next.previous = start;
            }
            queue.extend(candidate(&symbols, start));
            queue.extend((start > 0).then(|| candidate(&symbols, symbols[start].previous)).flatten());
        }
        for (start, symbol) in symbols.iter().enumerate().filter(|(_, symbol)| symbol.end > 0) {
            let piece = &bytes[start..symbol.end];
            match self.pieces.get(piece) {
                Some(&(id, _)) => ids.push(id),
                None => ids.extend(piece.iter().filter_map(|&byte| self.fallback[byte as usize])),
            }
        }
    }

    /// One symbol per character, or per byte where a byte-level vocabulary lacks the character.
    fn characters(&self, text: &str) -> Vec<Symbol> {
        let mut symbols = vec![Symbol::default(); text.len()];
        let mut previous = 0;
        for (start, character) in text.char_indices() {
            let bytes = &text.as_bytes()[start..start + character.len_utf8()];
            let by_byte = !self.pieces.contains_key(bytes) && self.pieces.contains_key(&bytes[..1]);
            let width = if by_byte { 1 } else { bytes.len() };
            for at in (start..start + bytes.len()).step_by(width) {
                symbols[at] = Symbol { previous, end: at + width };
                previous = at;
            }
        }
        symbols
    }
}

fn pair_index(bytes: &[u8]) -> usize {
    usize::from(bytes[0]) << 8 | usize::from(bytes[1])
}

/// An integer that falls as `score` rises.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { i32::MAX as u32 - bits }
}
