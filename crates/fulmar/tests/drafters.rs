//! DFlash drafters and multi-token heads against independent implementations, on every back end.

use crate::{devices, fixtures};
use fulmar_core::{
    Capacity, Description, Device, Drafter, Executor, Float, Guessing, Layout, LoadOptions, Matrix, Op, PAGE,
    Phase, Pick, Picked, Plan, Sampling, Segment, Slots, Step, Token, random::Random, reference::Reference,
};
use fulmar_engine::{Constraint, Engine, Job, Output, Settings, Stream, lower_with};
use safetensors::SafeTensors;
use std::{collections::HashMap, iter::zip, ops::Range, sync::Arc};

const CONTEXT: usize = 3 * PAGE;

struct Fixture {
    name: &'static str,
    model: Description,
    drafter: Drafter,
    expected: Vec<u8>,
}

impl Fixture {
    fn open(name: &'static str) -> Self {
        let path = fixtures().join("drafters").join(name);
        let (spec, options) = (path.to_str().unwrap(), Default::default());
        let target = if name.starts_with("heads") { path.clone() } else { path.with_file_name("target") };
        let target = fulmar_models::load(target.to_str().unwrap(), &options, &|_| ()).unwrap();
        let drafter = target.drafter.unwrap_or_else(|| {
            match fulmar_models::load_draft(spec, &target.description, &options, None, &|_| ()).unwrap() {
                fulmar_models::Draft::Drafter(drafter) => drafter,
                fulmar_models::Draft::Model(_) => panic!("{name} is no drafter"),
            }
        });
        let kind = if name.starts_with("trained") { "rounds" } else { "guesses" };
        let expected = std::fs::read(format!("{spec}.{kind}.safetensors")).unwrap();
        Self { name, model: target.description, drafter, expected }
    }

    fn tensor<T: bytemuck::Pod>(&self, name: &str) -> Vec<T> {
        bytemuck::pod_collect_to_vec(
            SafeTensors::deserialize(&self.expected).unwrap().tensor(name).unwrap().data(),
        )
    }

    fn plan(&self) -> Plan {
        lower_with(&self.model, Some(&self.drafter))
    }

    /// With a head that passes the drafter's hidden states on as they are.
    fn transparent(&self) -> Plan {
        let (mut drafter, Matrix { rows, cols, .. }) = (self.drafter.clone(), &self.model.head);
        if let Drafter::Block(block) = &mut drafter {
            (block.logit_scale, block.logit_cap) = (1.0, None);
        }
        let identity: Vec<_> = (0..rows * cols).map(|at| f32::from(at / cols == at % cols)).collect();
        let head = Matrix::dense(*rows, *cols, Float::F32, bytemuck::cast_slice(&identity).to_vec().into());
        lower_with(&Description { head, ..self.model.clone() }, Some(&drafter))
    }

    fn engine(&self, device: &dyn Device, drafts: bool) -> Engine {
        let plan = lower_with(&self.model, Some(&self.drafter).filter(|_| drafts));
        let executor =
            device.load(&plan, &LoadOptions { poison: true, ..LoadOptions::new(CONTEXT) }, &|_, _| ());
        let guesses = Some(if matches!(self.drafter, Drafter::Chain(_)) { 3 } else { 15 });
        let settings = Settings { guesses, prefix_cache: 4096, ..Settings::new(&plan, CONTEXT) };
        Engine::new(executor.unwrap(), settings).unwrap()
    }

    /// Each cut is a lane, and they draft together. Returns every row of each.
    fn draft(&self, device: &dyn Device, plan: &Plan) -> Vec<Vec<Picked>> {
        let options = LoadOptions { poison: true, ..LoadOptions::new(CONTEXT) };
        let executor = &mut *device.load(plan, &options, &|_, _| ()).unwrap();
        let [tokens, lengths, guesses] =
            ["tokens", "lengths", "guesses"].map(|name| self.tensor::<u32>(name));
        let segment = |lane: usize, start: usize, ids: &[u32], picks: Range<usize>| Segment {
            tokens: ids.iter().map(|&id| Token::Known(id)).collect(),
            start,
            dropped: 0,
            pages: vec![
                (3 * lane as u32..).take((start + ids.len()).div_ceil(PAGE)).collect();
                plan.pools.len()
            ],
            slots: Slots { from: lane as u32, to: lane as u32, ..Slots::default() },
            picks: picks.map(|row| Pick { row, logits: true, ..Pick::default() }).collect(),
        };
        let lanes: Vec<_> = lengths.iter().map(|&length| length as usize).enumerate().collect();
        for &(lane, n) in &lanes {
            let cuts = [0, n.saturating_sub(3).max(1), n.saturating_sub(2).max(1), n];
            for rows in cuts.windows(2).map(|pair| pair[0]..pair[1]).filter(|rows| !rows.is_empty()) {
                let phase = if rows.start == 0 { Phase::Prefill } else { Phase::Decode };
                run(executor, Step::new(phase, vec![segment(lane, rows.start, &tokens[rows], 0..1)]));
            }
        }
        let mut rows = vec![Vec::new(); lanes.len()];
        let mut pass = |lanes: &[(usize, usize)], segment: &dyn Fn(usize, usize) -> Segment| {
            let segments = lanes.iter().map(|&(lane, n)| segment(lane, n)).collect();
            let results = run(executor, Step { drafts: true, ..Step::new(Phase::Decode, segments) });
            zip(lanes, results.chunks(results.len() / lanes.len()))
                .for_each(|(&(lane, _), own)| rows[lane].extend_from_slice(own));
        };
        match plan.draft.as_ref().unwrap().guessing {
            Guessing::Block { rows, mask, .. } => lanes.chunks(3).for_each(|lanes| {
                pass(lanes, &|lane, n| {
                    segment(lane, n, &[vec![tokens[n]], vec![mask; rows - 1]].concat(), 0..rows)
                });
            }),
            Guessing::Chain { .. } => (0..3).for_each(|link| {
                let id = |lane, n| if link == 0 { tokens[n] } else { guesses[3 * lane + link - 1] };
                pass(&lanes, &|lane, n| segment(lane, n + link, &[id(lane, n)], 0..1));
            }),
        }
        rows
    }

    /// The worst relative error of the rows' first `len` logits.
    fn error(&self, rows: &[Vec<Picked>], name: &str, len: usize) -> f32 {
        let (rows, expected) = (rows.concat(), self.tensor::<f32>(name));
        assert_eq!(rows.len() * len, expected.len());
        let error = |(picked, expected): (Picked, &[f32])| {
            let squares: f32 = zip(picked.logits.unwrap(), expected).map(|(a, e)| (a - e).powi(2)).sum();
            (squares / expected.iter().map(|e| e * e).sum::<f32>()).sqrt()
        };
        zip(rows, expected.chunks(len)).map(error).max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap()
    }

    /// Compares each guess that is clearly ahead, given the expected ones before it.
    fn check_guesses(&self, plan: &Plan, rows: &[Vec<Picked>], label: &str) {
        let [tokens, lengths, guesses] =
            ["tokens", "lengths", "guesses"].map(|name| self.tensor::<u32>(name));
        let (margins, count, mut compared) = (self.tensor::<f32>("margins"), guesses.len() / rows.len(), 0);
        for (at, &expected) in guesses.iter().enumerate().filter(|&(at, _)| margins[at] > 0.1) {
            let (lane, index) = (at / count, at % count);
            let picked = &rows[lane][rows[lane].len() - count + index];
            let guess = match &plan.draft.as_ref().unwrap().guessing {
                Guessing::Block { selector: Some(selector), .. } => {
                    let previous = if index == 0 { tokens[lengths[lane] as usize] } else { guesses[at - 1] };
                    picked.shortlist.as_ref().unwrap().select(selector, previous, &Pick::default())
                }
                _ => picked.token,
            };
            assert_eq!(guess, Some(expected), "{label}: guess {index} of lane {lane}");
            compared += 1;
        }
        assert!(3 * compared > guesses.len(), "{label}: only {compared} guesses are clear");
    }

    fn devices(&self) -> impl Iterator<Item = Box<dyn Device>> {
        [Box::new(Reference) as _].into_iter().chain(devices(self.name))
    }
}

fn run(executor: &mut dyn Executor, step: Step) -> Vec<Picked> {
    executor.submit(&step).and_then(|()| executor.collect()).unwrap()
}

/// The reply, and the guesses that each round kept.
fn finish(stream: Stream) -> (Vec<u32>, Vec<u32>) {
    let (mut reply, mut rounds) = (Vec::new(), Vec::new());
    for output in stream {
        match output.unwrap() {
            Output::Token(token) => reply.push(token.id),
            Output::Verified { accepted, .. } => rounds.push(accepted as u32),
            _ => {}
        }
    }
    (reply, rounds)
}

#[test]
fn hidden_states_logits_and_guesses_match() {
    for fixture in
        ["random/dflash", "random/dflash2", "heads/qwen3.5", "heads/qwen3.5-moe"].map(Fixture::open)
    {
        let plan = fixture.plan();
        for device in fixture.devices() {
            let label = format!("{} on {}, {}", fixture.name, device.info(), device.info().kernels);
            let rows = fixture.draft(&*device, &plan);
            let logits = fixture.error(&rows, "logits", plan.vocabulary());
            let hidden =
                fixture.error(&fixture.draft(&*device, &fixture.transparent()), "hidden", plan.width());
            println!("{label}: hidden {hidden:.5}, logits {logits:.5}");
            let tolerance = if device.info().name == "reference" { 1e-4 } else { 0.04 };
            assert!(hidden < tolerance && logits < tolerance, "{label}: {hidden}, {logits}");
            fixture.check_guesses(&plan, &rows, &label);
        }
    }
}

#[test]
fn trained_drafters_are_accepted_round_by_round_as_the_package_accepts_them() {
    for fixture in ["trained/dflash", "trained/dflash2"].map(Fixture::open) {
        let expected = |part: &str| {
            (0..4).map(|case| fixture.tensor::<u32>(&format!("{case}.{part}"))).collect::<Vec<_>>()
        };
        let (prompts, replies, rounds) = (expected("prompt"), expected("reply"), expected("accepted"));
        assert!(replies.concat().len() > 2 * rounds.concat().len());
        for device in fixture.devices() {
            // Room for one more block, so that the last round is a whole one too.
            let jobs = zip(&prompts, &replies)
                .map(|(prompt, reply)| Job { max_tokens: reply.len() + 8, ..Job::new(prompt.clone()) });
            let streams = fixture.engine(&*device, true).submit_all(jobs).unwrap();
            for (case, (reply, accepted)) in streams.into_iter().map(finish).enumerate() {
                let label = format!("{} on {:?}, prompt {case}", fixture.name, device.info());
                assert_eq!(reply[..replies[case].len()], replies[case], "{label}");
                assert_eq!(accepted[..rounds[case].len()], rounds[case], "{label}");
            }
        }
    }
}

/// Bans a third of the tokens, and another third after each.
#[derive(Clone)]
struct Rotating(u32);

impl Constraint for Rotating {
    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        Ok(Some(vec![0xb6db_6db6_u32.rotate_left(self.0); 8].into()))
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0 += token;
        Ok(())
    }

    fn fork(&self) -> Option<Box<dyn Constraint>> {
        Some(Box::new(self.clone()))
    }
}

#[test]
fn no_drafter_changes_a_reply() {
    for fixture in ["trained/dflash", "trained/dflash2", "heads/qwen3.5-moe"].map(Fixture::open) {
        let jobs = || {
            let job = |length: u32, max_tokens| Job {
                max_tokens,
                ..Job::new((0..length).map(|at| at * 7 % 60).collect())
            };
            let sampling =
                Sampling { temperature: 3.0, frequency_penalty: 0.3, seed: 5, ..Sampling::default() };
            [
                Job { rolling: true, ..job(170, 40) },
                Job { sampling, logprobs: Some(2), ..job(70, 24) },
                Job { sampling, constraint: Some(Box::new(Rotating(0))), ..job(5, 24) },
            ]
        };
        for device in fixture.devices() {
            let run = |engine: &Engine| -> (Vec<_>, Vec<_>) {
                engine.submit_all(jobs()).unwrap().into_iter().map(finish).unzip()
            };
            let (plain, drafting) = (run(&fixture.engine(&*device, false)).0, fixture.engine(&*device, true));
            let (label, first) = (format!("{} on {:?}", fixture.name, device.info()), run(&drafting));
            assert_eq!(first.0, plain, "{label}");
            assert!(
                first.1.iter().all(|rounds| !rounds.is_empty())
                    && first.1.concat().iter().any(|&kept| kept > 0),
                "{label}"
            );
            assert_eq!(run(&drafting), first, "from the prefix cache, {label}");
        }
    }
}

#[test]
fn drafting_survives_a_small_cache_and_cancels() {
    let cpu = fulmar_cpu::Cpu::new(Some(1));
    for fixture in ["trained/dflash", "trained/dflash2", "heads/qwen3.5"].map(Fixture::open) {
        let job = |seed: u64| {
            let mut random = Random::new(seed);
            let prompt = (0..20 + 6 * seed as u32).map(|at| at * 7 % 60).collect();
            // The first two outgrow the cache, whenever the others are cancelled.
            let rolling = seed < 2 || random.below(2) == 0;
            let [sampled, constrained] = [(); 2].map(|()| random.below(2) == 0);
            let sampling = Sampling { temperature: f32::from(sampled), seed, ..Sampling::default() };
            let constraint = constrained.then(|| Box::new(Rotating(0)) as _);
            Job { max_tokens: 150, rolling, sampling, constraint, ..Job::new(prompt) }
        };
        let (context, plan) = (2 * PAGE, fixture.plan());
        let executor =
            cpu.load(&plan, &LoadOptions { poison: true, ..LoadOptions::new(context) }, &|_, _| ()).unwrap();
        let Capacity { page_bytes, slot_bytes, .. } = executor.capacity();
        let cache_bytes = 4 * (page_bytes.iter().sum::<u64>() + slot_bytes);
        let settings = Settings { guesses: Some(5), cache_bytes, ..Settings::new(&plan, context) };
        let drafting = Engine::new(executor, settings).unwrap();
        let plan = lower_with(&fixture.model, None);
        let executor = cpu.load(&plan, &LoadOptions::new(context), &|_, _| ()).unwrap();
        let plain = Engine::new(executor, Settings::new(&plan, context)).unwrap();
        for (seed, mut stream) in zip(0.., drafting.submit_all((0..16).map(job)).unwrap()) {
            if seed % 4 == 3 {
                stream.nth(5);
                continue;
            }
            let (reply, rounds) = finish(stream);
            assert_eq!(reply, finish(plain.submit(job(seed)).unwrap()).0, "{}, job {seed}", fixture.name);
            assert!(!rounds.is_empty());
        }
        assert!(drafting.stats().preemptions > 0, "{}", fixture.name);
    }
}

#[test]
fn sampling_with_drafts_keeps_the_distribution() {
    const DRAWS: usize = 3000;
    let (fixture, sampling) =
        (Fixture::open("trained/dflash2"), Sampling { temperature: 4.0, top_k: 2, ..Sampling::default() });
    let [plain, drafting] =
        [false, true].map(|drafts| fixture.engine(&fulmar_cpu::Cpu::new(Some(1)), drafts));
    let best = (0..4).max_by_key(|case| fixture.tensor::<u32>(&format!("{case}.accepted"))[0]).unwrap();
    let prompt = fixture.tensor::<u32>(&format!("{best}.prompt"));
    let (mut counts, mut kept) = (HashMap::<_, usize>::new(), [0; 3]);
    for seed in 0..DRAWS as u64 {
        let job = Job { max_tokens: 4, sampling: Sampling { seed, ..sampling }, ..Job::new(prompt.clone()) };
        let (reply, rounds) = finish(drafting.submit(job).unwrap());
        *counts.entry(reply).or_default() += 1;
        kept[rounds[0] as usize] += 1;
    }
    assert!(kept.iter().all(|&count| count > DRAWS / 50), "{kept:?}");

    let chance = |before: &[u32], token: u32| {
        let job = Job { max_tokens: 1, logprobs: Some(2), ..Job::new([&prompt, before].concat()) };
        let top = plain.submit(job).unwrap().find_map(|output| match output.unwrap() {
            Output::Token(token) => Some(token.logprobs.unwrap().top),
            _ => None,
        });
        let weights: HashMap<_, _> =
            top.unwrap().into_iter().map(|(id, log)| (id, (log / sampling.temperature).exp())).collect();
        weights.get(&token).map_or(0.0, |weight| weight / weights.values().sum::<f32>())
    };
    let term = |(reply, &count): (&Vec<u32>, &usize)| {
        (count as f32).powi(2)
            / (0..4).map(|at| chance(&reply[..at], reply[at])).product::<f32>()
            / DRAWS as f32
    };
    // With 15 degrees of freedom, chance exceeds 37.7 once in a thousand times.
    let chi_squared = counts.iter().map(term).sum::<f32>() - DRAWS as f32;
    assert!(chi_squared < 37.7, "{chi_squared}");
}

#[test]
fn float_experts_in_a_head_do_not_change_a_quantised_models_logits_on_the_cpu() {
    let (fixture, path) = (Fixture::open("heads/qwen3.5-moe"), fixtures().join("drafters/heads/qwen3.5-moe"));
    let options = fulmar_models::Options { quantize: Some(fulmar::Format::Q8_0), ..Default::default() };
    let model = fulmar_models::load(path.to_str().unwrap(), &options, &|_| ()).unwrap().description;
    let [plain, drafting] = [None, Some(&fixture.drafter)].map(|drafter| {
        let plan = lower_with(&model, drafter);
        let floats =
            |op: &Op| matches!(op, Op::Experts(all) if matches!(all.up.weights.layout, Layout::Float(_)));
        assert_eq!(plan.ops.iter().any(floats), drafter.is_some());
        let mut executor =
            fulmar_cpu::Cpu::new(Some(1)).load(&plan, &LoadOptions::new(CONTEXT), &|_, _| ()).unwrap();
        let segment = Segment {
            tokens: (0..20).map(Token::Known).collect(),
            pages: vec![vec![0]; plan.pools.len()],
            picks: vec![Pick { row: 19, logits: true, ..Pick::default() }],
            ..Segment::default()
        };
        run(&mut *executor, Step::new(Phase::Prefill, vec![segment])).remove(0).logits.unwrap()
    });
    assert_eq!(plain, drafting);
}
