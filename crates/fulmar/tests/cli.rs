//! The command as a user runs it, on a tiny synthetic model whose tokens are bytes.

use crate::{fixtures, signal};
use fulmar::{DeviceChoice, Options, Request};
use serde_json::{Value, json};
use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
};

const ENDLESS: &str =
    "run synthetic:tiny Hi --device cpu --context 128 --rolling --ignore-eos --temperature 9";

fn start(line: &str, more: &[&Path]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fulmar"));
    command.args(line.split(' ')).args(more).env("HF_HUB_OFFLINE", "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn fulmar(line: &str, more: &[&Path], input: &[u8]) -> Output {
    let mut child = start(line, more);
    // A command that fails early does not read its input.
    let _ = child.stdin.take().unwrap().write_all(input);
    child.wait_with_output().unwrap()
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

fn object(line: &str, input: &[u8]) -> Value {
    let output = fulmar(&format!("{line} --device cpu --json"), &[], input);
    assert!(output.status.success(), "{line}: {}", text(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Requires one line of error that has all the words, and nothing on standard output.
fn assert_fails(output: &Output, code: i32, words: &[&str]) {
    let error = text(&output.stderr);
    assert_eq!(
        (output.status.code(), error.lines().count(), &*output.stdout),
        (Some(code), 1, &[][..]),
        "{error}"
    );
    assert!(words.iter().all(|word| error.contains(word)), "{words:?} are not all in {error}");
}

#[test]
fn run_streams_the_text_that_its_json_holds() {
    let line = "run synthetic:tiny Hi --max-tokens 20 --ignore-eos --temperature 1 --seed 5";
    let (reply, streamed) = (object(line, b""), fulmar(&format!("{line} --device cpu"), &[], b""));
    assert_eq!(
        text(&streamed.stdout).trim_end_matches('\n'),
        reply["text"].as_str().unwrap().trim_end_matches('\n')
    );
    assert_eq!(
        (reply["token_ids"].as_array().unwrap().len(), &reply["finish_reason"]),
        (20, &json!("length"))
    );
    assert_eq!(reply["timings"]["prompt_tokens"], reply["prompt_token_ids"].as_array().unwrap().len());
    assert!(reply["timings"]["decode_tokens_per_sec"].as_f64().unwrap() > 0.0);
    assert!(reply["device"].as_str().unwrap().starts_with("cpu"));
    assert_ne!(object(&line.replace("--seed 5", "--seed 6"), b"")["token_ids"], reply["token_ids"]);
}

#[test]
fn a_prompt_reads_the_same_from_any_editor() {
    let prompt = |line: &str, input: &[u8]| {
        object(&format!("{line} --max-tokens 1"), input)["prompt_token_ids"].clone()
    };
    let typed = prompt("run synthetic:tiny a\nb", b"");
    assert_eq!(prompt("run synthetic:tiny", b"a\nb\n"), typed);
    assert_eq!(prompt("run synthetic:tiny -", b"\xef\xbb\xbfa\r\nb\r\n"), typed);
    assert_eq!(prompt("run synthetic:tiny --raw", b"ab\n"), json!(b"ab\n"));
    assert_ne!(prompt("run synthetic:tiny a\nb --system Terse.", b""), typed);
    assert_fails(&fulmar("run synthetic:tiny", &[], b"\xff\xfea\0"), 1, &["standard input", "UTF-8"]);
}

#[test]
fn a_full_context_ends_with_length_unless_it_rolls() {
    let line = "run synthetic:tiny --raw --context 128 --ignore-eos --max-tokens 300";
    let generated =
        |line: &str, prompt| object(line, &vec![b'a'; prompt])["token_ids"].as_array().unwrap().len();
    assert_eq!(generated(line, 100), 28);
    assert_eq!(generated(&format!("{line} --rolling"), 200), 300);
    assert_fails(
        &fulmar(&format!("{line} --device cpu"), &[], &[b'a'; 200]),
        1,
        &["200", "128", "--context"],
    );

    let rolled = fulmar(&format!("{ENDLESS} --max-tokens 400"), &[], b"");
    assert_eq!(text(&rolled.stderr).matches("is full").count(), 1);
}

#[test]
fn drafts_do_not_change_the_reply() {
    let run = |draft| {
        object(&format!("run synthetic:tiny abababab --max-tokens 60 --ignore-eos --draft {draft}"), b"")
    };
    let plain = run("off");
    assert!(plain.get("speculation").is_none());
    let own =
        ["synthetic:dflash --draft-quantize q4_0 --draft-length 15", "synthetic:dflash2 --draft-length 7"];
    for drafted in own.map(run) {
        assert_eq!(drafted["token_ids"], plain["token_ids"]);
        assert!(drafted["speculation"]["drafted"].as_u64() > Some(60));
    }
    for drafted in ["ngram", "synthetic:tiny"].map(run) {
        assert_eq!(drafted["token_ids"], plain["token_ids"]);
        assert!(drafted["speculation"]["accepted"].as_u64() <= drafted["speculation"]["drafted"].as_u64());
    }
}

#[test]
fn a_draft_option_that_would_do_nothing_is_refused() {
    for (options, word) in [
        ("--draft off --draft-length 3", "`--draft-length`"),
        ("--draft synthetic:dflash2 --draft-length 8", "1 to 7"),
        ("--draft ngram --draft-quantize q8_0", "`--draft-quantize`"),
        ("--draft-quantize q8_0", "`--draft-quantize`"),
    ] {
        assert_fails(&fulmar(&format!("run synthetic:tiny Hi --device cpu {options}"), &[], b""), 1, &[word]);
    }
    for length in [0, 16] {
        let refused =
            fulmar::load("synthetic:tiny", &Options { draft_length: Some(length), ..Options::default() });
        assert!(refused.err().unwrap().to_string().contains("1 to 15"));
    }
}

#[test]
fn a_schema_is_enforced_or_refused() {
    let run = |schema: &[u8]| fulmar("run synthetic:tiny Hi --device cpu --json-schema -", &[], schema);
    let reply: String =
        serde_json::from_slice(&run(br#"{"type": "string", "pattern": "^[0-9]{4}$"}"#).stdout).unwrap();
    assert!(reply.len() == 4 && reply.bytes().all(|byte| byte.is_ascii_digit()), "{reply}");
    assert_fails(&run(br#"{"type": "string", "pattern": "^(a$"}"#), 1, &[]);
    assert_fails(&run(b"{"), 1, &["not JSON"]);
    let line = "run synthetic:tiny Hi --device cpu --max-tokens 2 --json-schema -";
    let cut = fulmar(line, &[], br#"{"const": "fulmar"}"#);
    assert!(cut.status.code() == Some(1) && text(&cut.stderr).contains("cut short"));
}

#[test]
fn chat_keeps_the_conversation_until_it_is_cleared() {
    let input = format!("{0}\n\nSecond\\\nline\n/clear\n{0}\n/exit\nUnread\n", "First. ".repeat(10));
    let output =
        fulmar("chat synthetic:tiny --device cpu --max-tokens 4 --ignore-eos", &[], input.as_bytes());
    let reports: Vec<_> = text(&output.stderr).lines().filter(|line| line.starts_with("[cpu")).collect();
    let read = |turn: usize| reports[turn].split(' ').nth(2).unwrap().parse::<usize>().unwrap();
    assert!(output.status.success() && reports.len() == 3, "{reports:?}");
    assert!(
        read(1) > read(0) + 11 && read(2) == read(0) && reports[1].contains("(64 cached)"),
        "{reports:?}"
    );
}

#[test]
fn bench_times_every_combination() {
    let report =
        object("bench synthetic:tiny --prompt 0,70 --generate 5 --depth 0,128 --batch 3 --repeats 2", b"");
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), 4);
    for (result, (prompt, depth)) in results.iter().zip([(0, 0), (70, 0), (0, 128), (70, 128)]) {
        let counts = ["prompt_tokens", "generated_tokens", "depth"].map(|key| result[key].as_u64().unwrap());
        assert_eq!(counts, [3 * prompt, 15, depth]);
        assert_eq!(result["prefill_tokens_per_sec"].is_null(), prompt == 0);
        for key in [
            "decode_tokens_per_sec",
            "total_tokens_per_sec",
            "total_time_sec",
            "peak_memory_gb",
            "gb_per_sec",
        ] {
            assert!(result[key].as_f64().unwrap() > 0.0, "{key}");
        }
    }
}

#[test]
fn bench_times_listed_cases_in_order() {
    let report = object("bench synthetic:tiny --case 0,5,64,2 --case 9,0,0,1 --repeats 1", b"");
    let counts =
        |index: usize| ["prompt_tokens", "depth", "batch"].map(|key| report["results"][index][key].as_u64());
    assert_eq!([counts(0), counts(1)], [[0, 64, 2].map(Some), [9, 0, 1].map(Some)]);
}

/// Runs a mode of `bench` on two short scenarios. Returns its JSON, and the file that holds that.
fn bench_mode(line: &str, folder: &Path, against: &[&Path]) -> (Value, PathBuf) {
    let line = format!(
        "bench {line} --scenario micro_generation,short_generation --max-tokens 12 --repeats 2 --json"
    );
    let output = fulmar(&line, &[&["--output-dir".as_ref(), folder], against].concat(), b"");
    assert!(output.status.success(), "{}", text(&output.stderr));
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort_by_key(|file| file.extension().map(ToOwned::to_owned));
    assert_eq!(files.len(), 3);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(&files[2]).unwrap()).unwrap(), report);
    (report, files.remove(2))
}

#[test]
fn bench_compares_with_options_a_saved_suite_or_a_server() {
    let folder = tempfile::tempdir().unwrap();
    let own = "synthetic:tiny --device cpu --threads 1";
    let (suite, saved) = bench_mode(&format!("{own} --mode full"), &folder.path().join("suite"), &[]);
    assert_eq!([0, 1].map(|index| suite["results"][index]["generated_tokens"].clone()), [10, 12]);

    let mut server = start(&format!("serve {own} --port 0"), &[]);
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
    let url = log.find_map(|line| Some(line.split_once(" at ")?.1.to_owned())).unwrap();
    let other = format!("{own} --quantize gf4");
    let baselines: [(Vec<&Path>, bool, bool); 4] = [
        (own.split(' ').map(Path::new).collect(), true, true),
        (other.split(' ').map(Path::new).collect(), true, false),
        (vec![&saved], false, true),
        (vec![url.as_ref()], true, true),
    ];
    let compare = |index: usize| {
        let against = [&["--against".as_ref()], &baselines[index].0[..]].concat();
        bench_mode(&format!("{own} --mode compare"), &folder.path().join(index.to_string()), &against).0
    };
    let reports = std::panic::catch_unwind(|| [0, 1, 2, 3].map(compare));
    server.kill().and_then(|()| server.wait()).unwrap();
    for (report, (_, alternated, agree)) in reports.unwrap().iter().zip(baselines) {
        let pairs = report["individual_comparisons"].as_array().unwrap();
        assert_eq!((pairs.len(), &report["alternated"]), (2, &json!(alternated)));
        assert_eq!(pairs.iter().all(|pair| pair["outputs_agree"] == true), agree, "{report}");
    }
}

#[test]
fn bench_times_attention_and_lists_what_it_skips() {
    let line = "bench synthetic:tiny --repeats 2 --context 128 --scenario attention_layer_128,long_context_4k,attention_128x128";
    let suite = object(&format!("{line} --mode full"), b"");
    assert_eq!(suite["results"][0]["name"], "attention_layer_128");
    assert!(suite["results"][0]["prefill_tokens_per_sec"].as_f64().unwrap() > 0.0);
    assert!(suite["omitted"][0]["reason"].as_str().unwrap().contains("the context holds 128"));
    let comparison =
        object("bench synthetic:tiny --repeats 2 --mode compare --scenario attention_128x128", b"");
    assert_eq!(comparison["individual_comparisons"][0]["outputs_agree"], true);
    assert!(comparison["standard"]["optimization"].as_str().unwrap().starts_with("plain"));
}

#[test]
fn perplexity_scores_all_but_each_windows_first_token() {
    let sample = "Fulmars nest on cliffs. ".repeat(12);
    let score = |options: &str| {
        object(&format!("perplexity synthetic:tiny - --context 128 {options}"), sample.as_bytes())
    };
    let same = score("--against synthetic:tiny");
    assert_eq!((&same["tokens"], &same["kl_divergence"]), (&json!(288 - 3), &json!(0.0)));
    assert_eq!(same["perplexity"], same["against_perplexity"]);
    assert_eq!(score("--rolling")["tokens"], 288 - 1);
    let divergence = score("--kv-cache fp8 --against synthetic:tiny")["kl_divergence"].as_f64().unwrap();
    assert!(divergence > 0.0 && divergence < 0.1, "{divergence}");
    assert_fails(&fulmar("perplexity synthetic:tiny - --device cpu", &[], b"a"), 1, &["two tokens"]);
}

#[test]
fn convert_writes_a_model_that_runs_the_same_and_never_overwrites() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("tiny.gguf");
    let convert = || fulmar("convert --quantize q8_0 synthetic:tiny", &[&out], b"");
    assert!(convert().status.success());
    let written = fs::read(&out).unwrap();
    assert_fails(&convert(), 1, &["tiny.gguf", "exists"]);
    assert_eq!((fs::read(&out).unwrap(), fs::read_dir(folder.path()).unwrap().count()), (written, 1));

    let reply = |model: &str, quantize| {
        let options =
            Options { device: DeviceChoice::Cpu, quantize, tokens_only: true, ..Options::default() };
        let request = Request { max_tokens: Some(30), ignore_eos: true, ..Request::user("Hi") };
        fulmar::load(model, &options).unwrap().generate(request).unwrap().complete().unwrap().tokens
    };
    assert_eq!(reply(out.to_str().unwrap(), None), reply("synthetic:tiny", "q8_0".parse().ok()));
}

#[test]
#[cfg(target_os = "linux")]
fn limits_on_files_and_memory_end_in_one_line() {
    let folder = tempfile::tempdir().unwrap();
    let limited = |limit: &str, line: &str| {
        let script = format!("ulimit {limit}; exec \"$0\" {line}");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_fulmar")]).current_dir(&folder).output().unwrap()
    };
    assert_fails(&limited("-f 100", "convert synthetic:tiny tiny.gguf"), 1, &["tiny.gguf", "space"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    assert_fails(&limited("-d 30000", "run synthetic:tiny < /dev/zero"), 1, &["out of memory; free some"]);
}

#[test]
fn doctor_checks_the_cpu() {
    let cpu = &object("doctor", b"")["devices"][0];
    assert_eq!((&cpu["backend"], &cpu["failures"]), (&json!("cpu"), &json!([])));
    assert!(cpu["checks"].as_u64() > Some(0) && cpu["bandwidth_gb_per_sec"].as_f64() > Some(0.0));
}

#[test]
fn mistakes_get_one_line_and_their_exit_code() {
    let absent = if cfg!(target_os = "macos") { "cuda" } else { "metal" };
    for (line, code, word) in [
        ("run no/such/folder Hi", 1, "no/such/folder"),
        ("run nobody/nothing Hi", 1, "nobody/nothing"),
        ("run synthetic:huge Hi", 1, "qwen3-8b"),
        ("run synthetic:tiny Hi --context 9999999", 1, "262144"),
        (&format!("run synthetic:tiny Hi --device {absent}"), 1, "--device"),
        ("perplexity synthetic:tiny no-such.txt", 1, "no-such.txt"),
        ("run synthetic:tiny", 2, "empty"),
        ("run synthetic:tiny Hi --top-p 2", 2, "top-p"),
        ("bench synthetic:tiny --context 10", 2, "--context"),
        ("bench synthetic:tiny --mode full --scenario huge", 2, "huge"),
        ("bench synthetic:tiny --mode quick --against synthetic:tiny", 2, "--mode compare"),
        ("bench synthetic:tiny --mode compare --against synthetic:tiny --json", 2, "--json"),
        ("bench synthetic:tiny --mode compare --quantize q8_0", 2, "--against"),
        ("bench a.json --mode compare --against b.json --threads 1", 2, "b.json"),
        ("bench no-such.json --mode compare --against b.json", 1, "b.json"),
    ] {
        assert_fails(&fulmar(line, &[], b""), code, &[word]);
    }
    for line in [
        "run",
        "fly",
        "run synthetic:tiny Hi --raw --system Hi",
        "bench synthetic:tiny --batch 0",
        "bench synthetic:tiny --mode quick --depth 1",
    ] {
        assert_eq!(fulmar(line, &[], b"").status.code(), Some(2), "{line}");
    }
}

#[test]
fn damaged_models_name_what_is_wrong() {
    let original = |name| fs::read(fixtures().join("models/llama").join(name)).unwrap();
    let (config, weights) =
        (String::from_utf8(original("config.json")).unwrap(), original("model.safetensors"));
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 441520\n";
    for (config, weights, word) in [
        (config.clone(), &weights[..weights.len() / 2], "model.safetensors"),
        (config.clone(), pointer, "LFS"),
        (config.replace("llama", "puffin").replace("Llama", "Puffin"), &weights, "uffin"),
        (config.replace("301", "300"), &weights, "embed_tokens"),
        (config.clone(), &weights, "no tokenizer"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), config).unwrap();
        fs::write(folder.path().join("model.safetensors"), weights).unwrap();
        assert_fails(&fulmar("run --device cpu", &[folder.path()], b"Hi"), 1, &[word]);
    }
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let mut child = start(ENDLESS, &[]);
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && !text(&output.stderr).contains("error"), "{output:?}");
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_the_reply_and_reports_it() {
    let mut child = start(ENDLESS, &[]);
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let output = signal("INT", child);
    assert_eq!(output.status.code(), Some(130));
    assert!(text(&output.stderr).contains("wrote"));
}

#[test]
#[cfg(unix)]
fn a_conversion_that_is_ended_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let files = || fs::read_dir(&folder).unwrap().count();
    let mut child =
        start("convert synthetic:qwen3-0.6b --quantize q4_k_m", &[&folder.path().join("out.gguf")]);
    while files() == 0 && child.try_wait().unwrap().is_none() {
        std::thread::yield_now();
    }
    assert_eq!((signal("TERM", child).status.code(), files()), (Some(130), 0));
}
