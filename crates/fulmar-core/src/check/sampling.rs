//! A device's token must be the one that [`choose`] takes from the device's own logits.

use super::{
    Case, Verdict, close,
    model::{BF16, Model, VOCABULARY, WIDTH},
    script::Script,
    worst,
};
use crate::{
    CacheFormat, Device, Float, Matrix, Phase, Pick, Picked, Plan, Sampling, Seen, Step, Token,
    random::Random, sampling::choose,
};

pub fn cases() -> Vec<Case> {
    let case = |name: &str, plan: Plan, count: usize, pick: fn(&mut Random, usize, usize) -> Pick| {
        Case::new(format!("sampling/{name}"), move |device| draws(device, &plan, count, pick))
    };
    let plain = || Model::plain().finish();
    let mut tied = plain();
    tied.head = tied.head.select((0..VOCABULARY).map(|token| token % 7).collect());
    vec![
        case("filters", plain(), 96, filtered),
        case("adjustments", plain(), 192, adjusted),
        case("equal-logits", tied, 96, filtered),
        case("large-vocabulary", Model::plain().plan(151_937, BF16, None), 24, adjusted),
        Case::new("sampling/picked-tokens", picked_tokens),
        Case::new("sampling/non-finite", non_finite),
    ]
}

/// Every filter alone, at its extremes and together, by turns.
fn filtered(random: &mut Random, index: usize, _vocabulary: usize) -> Pick {
    const SETTINGS: [(f32, u32, f32, f32); 12] = [
        (0.0, 0, 1.0, 0.0),
        (1.0, 0, 1.0, 0.0),
        (3.0, 5, 1.0, 0.0),
        (2.0, 0, 0.5, 0.0),
        (2.0, 0, 1.0, 0.3),
        (4.0, 40, 0.7, 0.05),
        (5.0, 1, 1.0, 0.0),
        (1.5, 1_000_000, 0.95, 0.0),
        (3.0, 0, 0.0, 0.0),
        (3.0, 0, 1.0, 1.0),
        (0.01, 0, 0.9, 0.0),
        (8.0, 2000, 0.3, 0.0),
    ];
    let (temperature, top_k, top_p, min_p) = SETTINGS[index % SETTINGS.len()];
    let sampling = Sampling { temperature, top_k, top_p, min_p, seed: random.bits(), ..Sampling::default() };
    let logprobs = [None, Some(0), None, None, Some(5)][index % 5];
    Pick { sampling, counter: random.bits() >> (index % 64), logits: true, logprobs, ..Pick::default() }
}

/// Filters with random penalties, biases and allowed sets, some of which allow nothing.
fn adjusted(random: &mut Random, index: usize, vocabulary: usize) -> Pick {
    let mut pick = filtered(random, index, vocabulary);
    let some = |random: &mut Random| -> Vec<u32> {
        (0..vocabulary as u32).filter(|_| random.below(vocabulary) < 80).collect()
    };
    if random.below(2) == 0 {
        pick.sampling.repetition_penalty = random.between(0.7, 2.0);
        pick.sampling.presence_penalty = random.between(-1.0, 2.0);
        pick.sampling.frequency_penalty = random.between(-1.0, 1.0);
        let seen = some(random).into_iter();
        pick.seen = seen.map(|token| Seen { token, generated: random.below(4) as u32 }).collect();
    }
    if random.below(2) == 0 {
        let tokens = some(random).into_iter();
        let mut bias = || if random.below(4) == 0 { f32::NEG_INFINITY } else { random.between(-6.0, 6.0) };
        pick.bias = tokens.map(|token| (token, bias())).collect();
    }
    if random.below(3) == 0 {
        let words = [0, vocabulary / 64, vocabulary.div_ceil(32), vocabulary.div_ceil(32)][random.below(4)];
        pick.allowed = Some((0..words).map(|_| (random.bits() & random.bits()) as u32).collect());
    }
    pick
}

/// A step that extends each of the first sequences by one row with the given pick.
fn step(script: &mut Script, phase: Phase, picks: impl IntoIterator<Item = Pick>) -> Step {
    let segments = picks.into_iter().enumerate().map(|(id, pick)| {
        let mut segment = script.segment(id, 1);
        segment.picks.push(pick);
        segment
    });
    Step::new(phase, segments.collect())
}

fn verify(pick: &Pick, picked: &Picked, own: Option<u32>) -> Verdict {
    let logits = picked.logits.as_ref().ok_or("a pick that asked for logits got none")?;
    let expected = choose(logits, pick, own);
    if picked.token == expected {
        let same = picked.logprobs == pick.answer(expected, logits).logprobs;
        return same
            .then_some(())
            .ok_or(format!("log-probabilities {:?} are not its logits'", picked.logprobs));
    }
    Err(format!(
        "chose {:?} instead of {expected:?} with {:?}, {} biases and {:?} words of allowed set",
        picked.token,
        pick.sampling,
        pick.bias.len(),
        pick.allowed.as_ref().map(|words| words.len())
    ))
}

fn draws(
    device: &dyn Device,
    plan: &Plan,
    count: usize,
    pick: fn(&mut Random, usize, usize) -> Pick,
) -> Verdict {
    let mut script = Script::load(device, plan, CacheFormat::Bf16)?;
    let mut random = Random::new(7);
    let picks: Vec<_> = (0..count).map(|index| pick(&mut random, index, plan.vocabulary())).collect();
    let batches =
        picks.chunks(script.decode_rows().min(12)).zip([Phase::Prefill, Phase::Decode].iter().cycle());
    let steps: Vec<_> = batches.map(|(picks, &phase)| step(&mut script, phase, picks.to_vec())).collect();
    let results = script.run(&steps)?.concat();
    if results.iter().flat_map(|picked| picked.logits.iter().flatten()).any(|logit| !logit.is_finite()) {
        return Err("a logit is not finite".into());
    }
    picks.iter().zip(&results).try_for_each(|(pick, picked)| verify(pick, picked, None))
}

/// Three sequences take each other's tokens before the host has seen them. The results must be those
/// of feeding the same tokens by id. A strong reward for repeats shows whether a picked token counts.
fn picked_tokens(device: &dyn Device) -> Verdict {
    let plan = Model::plain().finish();
    let mut script = Script::load(device, &plan, CacheFormat::Bf16)?;
    let pick = |round: usize, id: usize| {
        let mut pick = Pick { logits: true, ..Pick::default() };
        if id > 0 {
            pick.sampling.frequency_penalty = -9.0;
        }
        if id == 2 {
            pick.seen = (0..VOCABULARY as u32).map(|token| Seen { token, generated: 1 }).collect();
        }
        pick.allowed = (round == 2 && id == 0).then(|| [].into());
        pick
    };
    let mut steps = Vec::new();
    for round in 0..6 {
        let phase = if round == 0 { Phase::Prefill } else { Phase::Decode };
        steps.push(step(&mut script, phase, (0..3).map(|id| pick(round, id))));
        for (id, segment) in steps[round].segments.iter_mut().enumerate().filter(|_| round > 0) {
            segment.tokens[0] = Token::Picked((id + 1) % 3);
        }
    }
    let chained = script.run(&steps)?;
    for (round, step) in steps.iter_mut().enumerate().skip(1) {
        for (id, segment) in step.segments.iter_mut().enumerate() {
            let own = chained[round - 1][(id + 1) % 3].token.unwrap_or(0);
            verify(&segment.picks[0], &chained[round][id], Some(own))?;
            segment.tokens[0] = Token::Known(own);
        }
    }
    let rows = chained.concat().into_iter().zip(script.run(&steps)?.concat()).enumerate();
    worst(rows.map(|(index, (chained, known))| {
        let [chained, known] = [chained, known].map(|picked| picked.logits.unwrap_or_default());
        (format!("step {} row {}", index / 3, index % 3), close(&chained, &known, 0.0))
    }))
}

/// A NaN in one row's embedding fails that pick alone; one infinite logit fails every pick.
fn non_finite(device: &dyn Device) -> Verdict {
    let spoil = |matrix: &Matrix, row: usize, value: f32| {
        let mut weights: Vec<f32> = (0..VOCABULARY).flat_map(|row| matrix.row(row)).collect();
        weights[row * WIDTH + 3] = value;
        let mut bytes = vec![0; 2 * weights.len()];
        Float::Bf16.encode(&weights, &mut bytes);
        Matrix::dense(VOCABULARY, WIDTH, Float::Bf16, bytes.into())
    };
    let plan = Model::plain().finish();
    let embedding = Plan { embedding: spoil(&plan.embedding, 1, f32::NAN), ..plan.clone() };
    let head = Plan { head: spoil(&plan.head, VOCABULARY - 1, f32::INFINITY), ..plan };
    for (plan, expected) in [(embedding, [true, false, true, true]), (head, [false; 4])] {
        for phase in [Phase::Prefill, Phase::Decode] {
            let mut script = Script::load(device, &plan, CacheFormat::Bf16)?;
            let picks =
                (0..4).map(|id| Pick { logits: false, ..filtered(&mut Random::new(1), id, VOCABULARY) });
            let mut step = step(&mut script, phase, picks);
            (0..).zip(&mut step.segments).for_each(|(id, segment)| segment.tokens[0] = Token::Known(id));
            let chosen: Vec<_> =
                script.run(&[step])?[0].iter().map(|picked| picked.token.is_some()).collect();
            if chosen != expected {
                return Err(format!("{phase:?} picks succeeded as {chosen:?} instead of {expected:?}"));
            }
        }
    }
    Ok(())
}
