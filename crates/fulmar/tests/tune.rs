//! The profiler and the tuner, on real devices and on one whose kernels and times are made up.

use crate::{devices, fixtures, read};
use fulmar_bench::tune::{CONTEXT, Start, Store, Tuned, Tuning, tune};
use fulmar_core::{
    CacheFormat, Capacity, Device, DeviceError, DeviceInfo, Executor, LoadOptions, Phase, Picked, Plan,
    Progress, Step,
    check::Trial,
    probe::{Build, Choices, Knob, Load, Operation, Part, Probe, Site, Versions},
    reference::Reference,
};
use serde_json::Value;
use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Output, Stdio},
    sync::atomic::AtomicBool,
    time::Duration,
};

/// The versions of a planted kernel, with the milliseconds that each takes.
const KERNELS: [(&str, f64); 9] = [
    ("poor", 30.0),
    ("default", 10.0),
    ("good", 8.0),
    ("forgets the cache", 1.0),
    ("drops one span of keys in 32", 2.0),
    ("rounds differently in a batch", 3.0),
    ("mixes up rows", 4.0),
    ("does not compile", 5.0),
    ("crashes the compiler", 6.0),
];

/// The reference with two sites: a kernel, and a setting that is faster alone and slower in a step.
struct Planted(&'static str);

struct Loaded {
    inner: Box<dyn Executor>,
    kernel: (&'static str, f64),
    selfish: bool,
}

impl Device for Planted {
    fn info(&self) -> DeviceInfo {
        Reference.info()
    }

    fn load(
        &self,
        plan: &Plan,
        options: &LoadOptions,
        progress: Progress,
    ) -> Result<Box<dyn Executor>, DeviceError> {
        Ok(Box::new(Loaded {
            inner: Reference.load(plan, options, progress)?,
            kernel: KERNELS[1],
            selfish: false,
        }))
    }

    fn versions(&self) -> Option<Versions> {
        Some(Versions { driver: self.0.into(), kernels: "1".into() })
    }

    fn bandwidth(&self) -> Result<f64, DeviceError> {
        Reference.bandwidth()
    }
}

impl Executor for Loaded {
    fn capacity(&self) -> Capacity {
        self.inner.capacity()
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        let mut step = step.clone();
        for segment in step.segments.iter_mut().filter(|_| step.phase == Phase::Decode) {
            match (self.kernel.0, segment.pages.first_mut()) {
                ("forgets the cache", _) => (segment.start, segment.dropped) = (0, segment.start),
                ("drops one span of keys in 32", Some(pages)) if pages.len() > 12 => {
                    pages.copy_within(4..8, 8)
                }
                ("does not compile" | "crashes the compiler", _) => panic!("it ran"),
                _ => {}
            }
        }
        self.inner.submit(&step)
    }

    fn collect(&mut self) -> Result<Vec<Picked>, DeviceError> {
        let mut picked = self.inner.collect()?;
        match (self.kernel.0, &mut picked[..]) {
            ("rounds differently in a batch", [_, _, _, .., Picked { logits: Some(logits), .. }]) => {
                logits[0] = logits[0].next_up();
            }
            ("mixes up rows", all @ [_, _, _, _, ..]) => all.rotate_left(1),
            _ => {}
        }
        Ok(picked)
    }

    fn peak_memory(&self) -> u64 {
        0
    }

    fn probe(&mut self) -> Option<&mut dyn Probe> {
        Some(self)
    }
}

impl Probe for Loaded {
    fn sites(&self) -> Vec<Site> {
        let site = |name: &str, count, default| Site {
            name: name.into(),
            loads: vec![Load { depth: 8191, ..Load::streams(1) }, Load::streams(8)],
            knobs: vec![Knob::new("version", 0..count, default)],
            allows: Box::new(|_| true),
        };
        vec![site("kernel", KERNELS.len(), 1), site("selfish", 2, 0)]
    }

    fn choose(&mut self, choices: &Choices) -> Result<(), DeviceError> {
        let values: Vec<_> = self.sites().iter().map(|site| site.chosen(choices)[0]).collect();
        (self.kernel, self.selfish) = (KERNELS[values[0]], values[1] == 1);
        Ok(())
    }

    fn builds(&mut self, _: &Step) -> Result<Vec<Build>, DeviceError> {
        let name = self.kernel.0;
        let run = move || match name {
            "does not compile" => Err("a syntax error".into()),
            "crashes the compiler" => panic!("a planted crash"),
            _ => Ok(()),
        };
        Ok(vec![Build { name: name.into(), site: Some("kernel".into()), run: Box::new(run) }])
    }

    fn parts(&mut self, _: &Step, _: usize) -> Result<Vec<Part>, DeviceError> {
        assert!(KERNELS[..3].contains(&self.kernel), "timed the kernel that {}", self.kernel.0);
        let part = |site: &str, time: f64| Part {
            operation: Operation::Attention,
            site: Some(site.into()),
            kernel: String::new(),
            calls: 1,
            seconds: time / 1e3,
        };
        Ok(vec![part("kernel", self.kernel.1), part("selfish", if self.selfish { 1.0 } else { 10.0 })])
    }

    fn seconds(&mut self, _: &Step, _: usize) -> Result<f64, DeviceError> {
        Ok((self.kernel.1 + if self.selfish { 15.0 } else { 10.0 }) / 1e3)
    }
}

fn search(start: Start, stopped: bool) -> Tuned {
    let plan = read(&fixtures().join("models/qwen3"));
    let model = Planted("").load(&plan, &LoadOptions::new(CONTEXT), &|_, _| ()).unwrap();
    // The search ends when it has tried everything.
    let (budget, stop, cache) = (Duration::from_secs(1 << 20), &AtomicBool::new(stopped), CacheFormat::Bf16);
    let tuning = Tuning { budget, start, cache, seed: 1, stop, progress: &|| () };
    tune(&Planted(""), &plan, model, &tuning).unwrap()
}

fn one(site: &str, knob: &str, value: usize) -> Choices {
    [(site.into(), [(knob.into(), value)].into())].into()
}

#[test]
fn wrong_but_fast_kernels_are_never_timed_and_a_winner_must_win_on_whole_steps() {
    let tuned = search(Start::Poor, false);
    let mut wrong: Vec<_> = tuned.wrong.iter().map(|own| (own.values["version"], &own.cause)).collect();
    wrong.sort();
    let against = wrong.iter().map(|(version, cause)| (*version, cause.contains("against the reference")));
    assert_eq!(Vec::from_iter(against), [(3, true), (4, true), (5, false), (6, false)], "{wrong:?}");
    assert_eq!(tuned.not_compiled.len(), 2);

    let mut choices = one("selfish", "version", 1);
    tuned.apply(&mut choices);
    assert_eq!(choices, one("kernel", "version", 2));
    let rates = &tuned.rates[0];
    let times = [rates.default, rates.start, rates.found, rates.r#final].map(|rate| (1e3 / rate).round());
    assert_eq!(times, [20.0, 40.0, 23.0, 18.0]);
}

#[test]
fn a_search_that_is_stopped_at_once_keeps_an_earlier_winner_but_no_wrong_one() {
    for (version, kept) in [(2, true), (3, false)] {
        let tuned = search(Start::From(one("kernel", "version", version)), true);
        assert_eq!((tuned.generations, tuned.sites[0].kept), (0, kept));
    }
}

#[test]
fn a_damaged_or_stale_profile_is_refused() {
    let (folder, choices) = (tempfile::tempdir().unwrap(), one("kernel", "version", 2));
    let store = Store::new(&folder.path().join("new"), &Planted("old")).unwrap();
    assert_eq!(store.read(), Ok(Choices::new()));
    store.update(|own| own.clone_from(&choices)).unwrap();
    let stale = Store::new(&folder.path().join("new"), &Planted("new")).unwrap().read();
    assert!(stale.unwrap_err().contains("another driver"));

    let text = fs::read_to_string(&store.path).unwrap();
    for (changed, fault) in [
        (text.replace("\"version\": 2", "\"version\": 3"), "damaged"),
        (text[..text.len() / 2].into(), "damaged"),
        ("[]".into(), "damaged"),
        (text.replace("\"version\": 1", "\"version\": 0"), "format"),
        (text.replace("\"kernel_version\": \"1\"", "\"kernel_version\": \"0\""), "other kernels"),
    ] {
        fs::write(&store.path, changed).unwrap();
        assert!(store.read().unwrap_err().contains(fault), "{fault}");
    }
    fs::write(&store.path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(store.read(), Ok(choices));
}

/// Each knob takes a value that differs from its default, as far as its site allows.
#[test]
fn chosen_kernels_run_in_place_of_the_defaults_and_pass_their_trial() {
    let plan = read(&fixtures().join("models/qwen3"));
    for device in devices("mistral") {
        let trial = Trial::all(&plan, 7).swap_remove(1);
        let mut executor =
            device.load(&trial.plan, &trial.options(2048, CacheFormat::Bf16), &|_, _| ()).unwrap();
        let (probe, mut choices) = (executor.probe().unwrap(), Choices::new());
        for site in probe.sites() {
            let mut values = site.defaults();
            for (index, knob) in site.knobs.iter().enumerate() {
                let others = knob.values.iter().filter(|&&value| value != knob.default);
                let with = |&value: &usize| [&values[..index], &[value], &values[index + 1..]].concat();
                values = others.map(with).rfind(|values| (site.allows)(values)).unwrap_or(values);
            }
            choices.insert(site.name.clone(), site.named(&values));
        }
        let mut exam = trial.exam(&[Load::streams(8), Load::PROMPT], 8, CacheFormat::Bf16);
        exam.solve().unwrap();
        probe.choose(&choices).unwrap();
        exam.prepare(probe).unwrap();
        assert_eq!(exam.mark(probe), Ok(()), "{}", device.info());

        let tuned = probe.parts(&exam.steps[1], 1).unwrap();
        probe.choose(&Choices::new()).unwrap();
        let untuned = probe.parts(&exam.steps[1], 1).unwrap();
        for site in choices.keys() {
            let kernel = |parts: &[Part]| {
                parts.iter().find(|part| part.site.as_ref() == Some(site)).map(|part| part.kernel.clone())
            };
            let (tuned, untuned) = (kernel(&tuned), kernel(&untuned));
            assert!(tuned != untuned || site.starts_with("prefill"), "{site} ran {tuned:?}");
        }
    }
}

fn command(line: &str, cache: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fulmar"));
    command
        .args(line.split(' '))
        .args(["--device", "cpu", "--threads", "1", "--json"])
        .env("FULMAR_CACHE", cache);
    command
}

fn object(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[test]
fn a_profile_counts_each_operations_bytes_and_shows_the_saved_choices() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::new(&folder.path().join("tuning"), &fulmar_cpu::Cpu::new(Some(1))).unwrap();
    let values = [("threads".into(), 1), ("patches".into(), 4)];
    store.update(|own| _ = own.insert("decode at width 256".into(), values.into())).unwrap();
    for (flag, patches) in [("", "patches: 4"), (" --untuned", "patches: 1")] {
        let line = format!("bench synthetic:tiny --profile --prompt 9 --depth 90 --batch 3{flag}");
        let report = object(&command(&line, folder.path()).output().unwrap());
        let [prefill, decode] = [0, 1].map(|index| &report["results"][index]);
        assert_eq!([&prefill["rows"], &prefill["depth"], &decode["rows"], &decode["depth"]], [9, 90, 3, 99]);
        let operations = decode["operations"].as_array().unwrap();
        let named = |name| operations.iter().find(|own| own["name"] == name).unwrap();
        // Two layers of bf16.
        assert_eq!(named("gate and up")["bytes"], 2 * 2 * (2 * 512 * 256));
        assert_eq!(named("attention")["bytes"], 2 * 2 * (3 * 100 * 2 * 2 * 128));
        let kernel = &named("down")["kernels"][0];
        assert!(
            kernel["calls"] == 2 && kernel["configuration"].as_str().unwrap().contains(patches),
            "{kernel}"
        );
        assert_eq!(report["kernels"].as_str().unwrap().contains("tuning profile"), flag.is_empty());
    }

    let run =
        || command("run synthetic:tiny Hi --max-tokens 8 --temperature 0", folder.path()).output().unwrap();
    let tuned = run();
    fs::write(&store.path, "{").unwrap();
    let untuned = run();
    assert_eq!(object(&tuned)["token_ids"], object(&untuned)["token_ids"]);
    let notes = [tuned, untuned].map(|output| String::from_utf8_lossy(&output.stderr).contains("is damaged"));
    assert_eq!(notes, [false, true]);
}

#[cfg(unix)]
#[test]
fn ctrl_c_ends_the_search_with_a_report_and_a_profile() {
    let folder = tempfile::tempdir().unwrap();
    let mut tune = command("tune synthetic:tiny --budget 1h", folder.path());
    let mut child = tune.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let output = crate::signal("INT", child);
    let report = object(&output);
    assert_eq!((output.status.code(), &report["interrupted"]), (Some(130), &true.into()));
    let profile: Value =
        serde_json::from_slice(&fs::read(report["profile"].as_str().unwrap()).unwrap()).unwrap();
    let sites = report["sites"].as_array().unwrap();
    assert_eq!(sites.len(), 2);
    for site in sites {
        assert_eq!(site["kept"], profile["sites"].get(site["name"].as_str().unwrap()).is_some());
    }
}
