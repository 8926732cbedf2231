//! Cancellation, failures, slow readers and the options of a job.

use crate::chaos::{Chaos, checked, job, prompt, read, settled};
use fulmar_core::{DeviceError, Sampling};
use fulmar_engine::{
    Constraint, EngineError, Finish, Job, Output,
    testing::{reply, scripted},
};
use std::sync::{Arc, mpsc};

#[test]
fn dropped_streams_stop_and_free_their_pages() {
    let model = Chaos::new(&[None], 4096);
    let engine = model.engine();
    for seed in 0..20 {
        engine.submit(job(prompt(seed, if seed % 2 == 0 { 5 } else { 3000 }), 4000)).unwrap().nth(1);
    }
    checked(&model, &engine, job(prompt(1, 31), 20));
    settled(&engine);
}

#[test]
fn cancelling_takes_effect_within_a_step() {
    let ((started, steps), (go, turns)) = (mpsc::channel(), mpsc::channel::<()>());
    let engine = scripted(8, 512, move |_: &[u32], _: &[u32]| {
        started.send(()).unwrap();
        let _ = turns.recv();
        Ok(vec![1])
    });
    let stream = engine.submit(Job::new(vec![1])).unwrap();
    steps.recv().unwrap();
    stream.canceller().cancel();
    drop(go);
    assert_eq!(read(stream).finish, Some(Finish::Cancelled));
    drop(engine);
    assert_eq!(steps.iter().count(), 0);
}

#[test]
fn an_unread_stream_holds_up_nobody_and_an_endless_one_pauses() {
    let model = Chaos::new(&[None], 128);
    let engine = model.engine();
    let _unread = engine.submit(job(prompt(1, 5), 100)).unwrap();
    let endless = engine.submit(Job { rolling: true, ..Job::new(prompt(2, 5)) }).unwrap();
    checked(&model, &engine, Job { rolling: true, ..job(prompt(3, 5), 6000) });
    let rows: usize = model.steps().iter().map(|step| step.segments.len()).sum();
    assert_eq!(rows, 100 + 4096 + 6000);
    assert_eq!(endless.take(5000).count(), 5000);
    settled(&engine);
}

#[test]
fn a_failed_step_fails_only_its_jobs() {
    let engine = scripted(8, 512, |prompt: &[u32], reply: &[u32]| match (prompt[0], reply) {
        (6, []) => Err(DeviceError::Unusable("injected".into())),
        (7, []) => panic!("injected"),
        _ => Ok(vec![1]),
    });
    for bad in [6, 7] {
        // The long prompt's last chunk, which fails, is a step of its own.
        let streams = engine.submit_all([job(vec![1], 50), job(vec![bad; 400], 50)]).unwrap();
        let [good, bad] = <[_; 2]>::try_from(streams).ok().unwrap();
        assert!(bad.last().unwrap().unwrap_err().to_string().contains("injected"));
        assert_eq!(read(good).tokens, [1; 50]);
    }
    settled(&engine);
}

/// Allows only the successor of the last token, and fails after token 5.
struct Counting(u32);

impl Constraint for Counting {
    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        if self.0 == 5 { Err("too far".into()) } else { Ok(Some([2 << self.0].into())) }
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0 = token;
        Ok(())
    }
}

#[test]
fn a_constraint_masks_every_token_and_never_fails_open() {
    let engine = scripted(8, 512, reply(vec![7]));
    let counting = |max_tokens| Job { constraint: Some(Box::new(Counting(0))), ..job(vec![1], max_tokens) };
    let others = (0..6).map(|_| job(vec![1], 20));
    let mut streams = engine.submit_all(others.chain([counting(4)])).unwrap();
    assert_eq!(read(streams.pop().unwrap()).tokens, [1, 2, 3, 4]);
    // Masks are made together, and each failure must reach its own job.
    let mixed = (0..8).map(|index| if index % 3 == 0 { job(vec![1], 20) } else { counting(9) });
    for (index, stream) in engine.submit_all(mixed).unwrap().into_iter().enumerate() {
        assert_eq!(matches!(stream.last(), Some(Err(EngineError::Constraint(_)))), index % 3 != 0);
    }
}

#[test]
fn logprobs_are_the_models_own_and_bias_moves_the_choice() {
    let engine = scripted(8, 512, |_: &[u32], _: &[u32]| Ok(vec![4, 2, 6]));
    let job = Job { logprobs: Some(2), bias: vec![(4, f32::NEG_INFINITY)], ..job(vec![1], 1) };
    let Some(Ok(Output::Token(token))) = engine.submit(job).unwrap().nth(2) else { panic!("no token") };
    let logprobs = token.logprobs.unwrap();
    let total = (-10f32).exp().ln_1p();
    assert_eq!(
        (token.id, logprobs.top[0].0, logprobs.top[1], logprobs.top.len()),
        (2, 4, (2, logprobs.chosen), 2)
    );
    assert!((logprobs.chosen + 10.0 + total).abs() < 1e-5 && (logprobs.top[0].1 + total).abs() < 1e-7);
}

#[test]
fn banning_every_token_is_an_error() {
    let job = Job { bias: (0..8).map(|id| (id, f32::NEG_INFINITY)).collect(), ..Job::new(vec![1]) };
    let last = scripted(8, 512, reply(vec![1])).submit(job).unwrap().last();
    assert!(matches!(last, Some(Err(EngineError::NoToken))));
}

#[test]
fn bad_jobs_are_refused_by_name() {
    let engine = scripted(8, 100, reply(vec![1]));
    let sampled = |sampling| Job { sampling, ..Job::new(vec![1]) };
    for (job, name) in [
        (Job::new(vec![]), "empty"),
        (Job::new(vec![8]), "token 8"),
        (Job { bias: vec![(9, 1.0)], ..Job::new(vec![1]) }, "token 9"),
        (Job { bias: vec![(2, 1.0), (2, 1.0)], ..Job::new(vec![1]) }, "two logit biases"),
        (Job { bias: vec![(2, f32::NAN)], ..Job::new(vec![1]) }, "NaN"),
        (Job { rolling: true, ..Job::new(vec![1]) }, "rolling"),
        (sampled(Sampling { temperature: -1.0, ..Sampling::default() }), "temperature"),
        (sampled(Sampling { top_p: f32::NAN, ..Sampling::default() }), "top-p"),
    ] {
        let error = engine.submit(job).err().unwrap();
        assert!(error.is_bad_request() && error.to_string().contains(name), "{error}");
    }
}
