use fulmar_text::{CalmVocabulary, Chat, GgufVocabulary, HubTokenizer, Message, Tokenizer, TokenizerSource};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{byte_vocabulary, show};

/// Ids 3 to 13. The last three can merge into the spelling of the BOS.
const PIECES: [&str; 11] = ["▁", "a", "b", "▁a", "ab", "▁ab", "s", ">", "<", "s>", "<x>"];

fn spellings() -> Vec<String> {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    ["<unk>", "<s>", "</s>"].into_iter().chain(PIECES).map(String::from).chain(bytes).collect()
}

/// A SentencePiece-style `tokenizer.json`, as Mistral's.
fn tokenizer_json() -> Value {
    let added = |id: usize, special: bool| json!({"id": id, "content": spellings()[id], "special": special});
    json!({
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [added(0, true), added(1, true), added(2, true), added(13, false)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE", "unk_token": "<unk>", "byte_fallback": true,
            "vocab": spellings().into_iter().zip(0..).collect::<Value>(),
            "merges": ["a b", ["▁", "ab"], "▁ a", "s >", "< s>"],
        },
    })
}

fn hub(json: &Value) -> HubTokenizer {
    let config = json!({
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
    });
    HubTokenizer {
        tokenizer_json: json.to_string().into(),
        tokenizer_config: Some(format!("\u{FEFF}{config:#}\r\n").into()),
        ..HubTokenizer::default()
    }
}

fn load(source: TokenizerSource) -> Tokenizer {
    Tokenizer::new(&source).unwrap()
}

fn refusal(source: TokenizerSource) -> String {
    Tokenizer::new(&source).unwrap_err().to_string()
}

fn calm(tokens: &[&[u8]], bos: Option<u32>) -> Tokenizer {
    let scores = (0..tokens.len()).map(|id| -(id as f32)).collect();
    let tokens = tokens.iter().flat_map(|token| [token, &b"\0"[..]].concat()).collect();
    load(TokenizerSource::Calm(CalmVocabulary { tokens, scores, bos, eos: vec![1] }))
}

#[test]
fn only_the_opening_text_gets_a_space() {
    let tokenizer = load(TokenizerSource::Hub(hub(&tokenizer_json())));
    assert_eq!(tokenizer.encode_prompt("ab a</s>ab<x>a").unwrap(), [1, 8, 6, 2, 7, 13, 4]);
    assert_eq!(tokenizer.decode(&[1, 8, 6]), "ab a");
    assert_eq!(tokenizer.decoder(&[1, 8]).push(6), " a");
    assert_eq!(tokenizer.end_tokens(), [2]);
}

#[test]
fn a_deferred_tokenizer_gives_the_same_ids_before_and_after_it_builds_its_tables() {
    let mut file = byte_vocabulary();
    file.tokens.extend(["ab", "Ġab", "Ã©", "Ã©a", "ba", "bab"].map(String::from));
    file.token_types.resize(file.tokens.len(), 1);
    file.merges = ["a b", "Ġ ab", "Ã ©", "Ã© a", "b a"].map(String::from).into();
    // Qwen's normaliser joins the accent to its letter, and Llama 3 takes `bab` whole.
    let byte_level =
        |pre: &str| TokenizerSource::Gguf(GgufVocabulary { pre: Some(pre.into()), ..file.clone() });
    for source in [TokenizerSource::Hub(hub(&tokenizer_json())), byte_level("qwen2"), byte_level("llama-bpe")]
    {
        let (whole, deferred) = (Tokenizer::new(&source).unwrap(), Tokenizer::deferred(&source).unwrap());
        let texts = ["ab ab a", "bab", "e\u{301}a éa<x>b", "<s> s>", "🐦", &"ab ".repeat(2000), "b ab"];
        for text in texts {
            assert_eq!(deferred.encode(text).unwrap(), whole.encode(text).unwrap(), "{text}");
        }
    }
}

#[test]
fn a_deferred_tokenizer_reports_a_bad_merge_once_it_builds_its_tables() {
    let file = GgufVocabulary { merges: vec!["x y".into()], ..byte_vocabulary() };
    let deferred = Tokenizer::deferred(&TokenizerSource::Gguf(file.clone())).unwrap();
    assert_eq!(deferred.encode("a").unwrap(), [97]);
    let error = deferred.encode(&"a".repeat(5000)).unwrap_err();
    assert_eq!(error.to_string(), refusal(TokenizerSource::Gguf(file)));
}

#[test]
fn there_is_never_a_second_bos() {
    let tokenizer = load(TokenizerSource::Hub(hub(&tokenizer_json())));
    assert_eq!(tokenizer.encode_chat(&Chat::new(vec![Message::user("ab")])).unwrap(), [1, 7, 2]);
    assert_eq!(tokenizer.encode_prompt("<s>ab").unwrap(), [1, 7]);
}

#[test]
fn text_cannot_merge_into_a_control_token() {
    let source = TokenizerSource::Hub(hub(&tokenizer_json()));
    for tokenizer in [load(TokenizerSource::Gguf(source.to_gguf(270).unwrap())), load(source)] {
        assert_eq!(tokenizer.encode("<s>").unwrap(), [3, 11, 12]);
    }
}

#[test]
fn a_marker_can_swallow_whitespace() {
    let mut json = tokenizer_json();
    json["added_tokens"][2]["rstrip"] = true.into();
    json["added_tokens"][3]["lstrip"] = true.into();
    let tokenizer = load(TokenizerSource::Hub(hub(&json)));
    assert_eq!(tokenizer.encode_prompt("</s>\n b  <x>").unwrap(), [1, 2, 5, 13]);
}

#[test]
fn byte_level_merges_stay_inside_words() {
    let mut file = byte_vocabulary();
    file.tokens.extend(["12", "Ġa"].map(String::from));
    file.token_types.extend([1, 1]);
    file.merges = ["1 2", "Ġ a"].map(String::from).into();
    let mut ids = |pre: &str| {
        file.pre = Some(pre.into());
        load(TokenizerSource::Gguf(file.clone())).encode("12 a").unwrap()
    };
    assert_eq!(ids("gpt-2"), [259, 260]);
    assert_eq!(ids("qwen2"), [49, 50, 260]);
    assert_eq!(ids("smollm"), [49, 50, 260]);
}

#[test]
fn export_pads_the_vocabulary_to_the_model() {
    let file = TokenizerSource::Bytes.to_gguf(261).unwrap();
    assert_eq!((file.model.as_str(), file.pre.as_deref(), file.eos), ("gpt2", Some("gpt-2"), Some(258)));
    assert_eq!(file.tokens[258..], ["<|im_end|>", "[PAD259]", "[PAD260]"]);
    assert_eq!(file.token_types[255..], [1, 3, 3, 3, 5, 5]);
}

#[test]
fn calm_merges_by_score_and_falls_back_to_bytes() {
    let tokenizer = calm(&[b"<s>", b"</s>", b"bc", b"ab", b"a", b"b", b"c", b"\xC3", b"\xA9", b""], Some(0));
    assert_eq!(tokenizer.encode_prompt("abcabé").unwrap(), [0, 4, 2, 3, 7, 8]);
    assert_eq!(tokenizer.decode(&[3, 7, 8]), "abé");
    assert_eq!(tokenizer.end_tokens(), [0, 1]);
}

#[test]
fn calm_guesses_the_chat_format() {
    let prompt = |markers: &[&str], bos| {
        let ascii: Vec<[u8; 1]> = (1..128).map(|byte| [byte]).collect();
        let tokens: Vec<&[u8]> =
            markers.iter().map(|m| m.as_bytes()).chain(ascii.iter().map(|b| &b[..])).collect();
        let tokenizer = calm(&tokens, bos);
        let chat = Chat::new(vec![Message::system("S"), Message::user("U")]);
        show(&tokenizer, &tokenizer.encode_chat(&chat).unwrap())
    };
    assert_eq!(
        prompt(&["<|im_start|>", "<|im_end|>"], Some(0)),
        "«<|im_start|>»system\nS«<|im_end|>»\n«<|im_start|>»user\nU«<|im_end|>»\n«<|im_start|>»assistant\n"
    );
    assert!(
        prompt(&["<bos>", "<eos>", "<start_of_turn>"], Some(0))
            .starts_with("«<bos>»«<start_of_turn>»user\nS")
    );
    assert_eq!(prompt(&["<s>", "</s>"], Some(0)), "«<s>»[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]");
}

#[test]
fn bad_files_are_refused_by_name() {
    let gguf = |change: fn(&mut GgufVocabulary)| {
        let mut file = byte_vocabulary();
        change(&mut file);
        refusal(TokenizerSource::Gguf(file))
    };
    let json = |bytes: &[u8]| {
        refusal(TokenizerSource::Hub(HubTokenizer { tokenizer_json: bytes.into(), ..Default::default() }))
    };
    let whole = tokenizer_json().to_string();
    let cases = [
        (gguf(|file| file.pre = Some("novel".into())), "pre-tokenizer \"novel\" is not supported"),
        (gguf(|file| file.model = "t5".into()), "model \"t5\" is not supported"),
        (gguf(|file| file.eos = Some(259)), "names token 259"),
        (gguf(|file| file.token_types.truncate(3)), "3 token types"),
        (gguf(|file| file.merges = vec!["no such".into()]), "is damaged"),
        (json(&whole.as_bytes()[..100]), "tokenizer.json is damaged"),
        (json(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (json(whole.replace(":13,", ":4000000000,").as_bytes()), "above the limit"),
        (json(br#"{"model": {"type": "Unigram", "vocab": []}}"#), "\"Unigram\" tokenizer model"),
        (HubTokenizer::read("missing".as_ref()).unwrap_err().to_string(), "tokenizer.json (no such file)"),
    ];
    for (message, expected) in cases {
        assert!(message.contains(expected) && !message.contains('\n'), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn export_keeps_ids_and_text(text in "[ab][ab é\n>s]{0,20}") {
        let source = TokenizerSource::Hub(hub(&tokenizer_json()));
        let converted = load(TokenizerSource::Gguf(source.to_gguf(270).unwrap()));
        let ids = converted.encode_prompt(&text).unwrap();
        prop_assert_eq!(&ids, &load(source).encode_prompt(&text).unwrap());
        prop_assert_eq!(converted.decode(&ids), text);
    }

    #[test]
    fn damaged_gguf_vocabularies_never_panic(
        model in prop::sample::select(vec!["gpt2", "llama", "gemma4"]),
        tokens in prop::collection::vec(("[abĠ▁]{0,2}|<0x6[12]>", 0..8i32, any::<f32>()), 0..8),
        merges in prop::collection::vec("[ab ]{0,4}", 0..3),
        bos in prop::option::of(0..10u32),
    ) {
        let (tokens, token_types, scores) = tokens.into_iter().collect();
        let file = GgufVocabulary { model: model.into(), tokens, token_types, scores, merges, bos, ..byte_vocabulary() };
        if let Ok(tokenizer) = Tokenizer::new(&TokenizerSource::Gguf(GgufVocabulary { eos: None, ..file })) {
            let ids = tokenizer.encode_prompt("ab a é").unwrap_or_default();
            prop_assert!(ids.iter().all(|&id| (id as usize) < tokenizer.len()));
        }
    }
}
