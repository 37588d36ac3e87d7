//! Which of a repository's files are downloaded.

use serde_json::json;

use super::stand_in::*;

#[test]
fn one_gguf_file_can_be_named() {
    let hub = Hub::serving(
        repository().into_iter().filter(|(name, _)| name.ends_with(".gguf")).collect(),
    );
    hub.generate("owner/tiny", &[]).fails_with(&["no config.json", "owner/tiny/llama3.gguf"]);
    hub.generate("owner/tiny/llama3.gguf@v1", &[]).exits(0);
    assert!(hub.log().contains("/revision/v1"));
    hub.generate("owner/tiny/llama3.gguf@v1", &[("HF_HUB_OFFLINE", "1")]).exits(0);
}

#[test]
fn what_cannot_be_used_is_refused_before_the_weights() {
    let altered = |name: &str, json: serde_json::Value| {
        let mut files = repository();
        files.insert(name.to_owned(), json.to_string().into_bytes());
        files.insert("../outside".into(), vec![0]);
        let hub = Hub::serving(files);
        let run = hub.generate("owner/tiny", &[]);
        let log = hub.log();
        assert!(!log.contains("model-0") && !log.contains("outside"), "{log}");
        run
    };
    altered("config.json", json!({ "model_type": "mamba" })).fails_with(&["mamba"]);
    let index = json!({ "weight_map": { "a": "../outside" } });
    altered("model.safetensors.index.json", index).fails_with(&["../outside"]);
    Hub::serving(Files::new()).generate("owner/other", &[]).fails_with(&[
        "owner/other",
        "404",
        "HF_TOKEN",
    ]);
}

#[test]
fn shards_are_found_without_an_index_or_with_a_stale_one() {
    let shard = |n: u32| (format!("w{n}"), json!(format!("model-0000{n}-of-00005.safetensors")));
    let stale = json!({ "weight_map": (1..=5).map(shard).collect::<serde_json::Map<_, _>>() });
    for index in [None, Some(stale)] {
        let mut files = repository();
        files.remove(INDEX);
        files.extend(index.map(|index| (INDEX.into(), index.to_string().into_bytes())));
        for other in ["consolidated.safetensors", "models/old.safetensors"] {
            files.insert(other.into(), vec![0]);
        }
        let hub = Hub::serving(files);
        hub.works(&[]);
        let mut weights = hub.downloads();
        weights.retain(|file| file.ends_with(".safetensors"));
        assert_eq!(weights, ["model-00001-of-00002.safetensors", SHARD]);
        hub.works(&[]);
        assert_eq!(hub.log(), "");
    }
}

#[test]
fn absent_weights_are_named_before_any_are_fetched() {
    let hub = Hub::serving(repository());
    hub.state().files.remove(SHARD);
    hub.generate("owner/tiny", &[]).fails_with(&["it has no", SHARD]);
    assert!(!hub.log().contains("model-00001"));

    hub.state().files.retain(|name, _| !name.starts_with("model"));
    hub.state().files.insert("pytorch_model-00001-of-00002.bin".into(), vec![0]);
    hub.generate("owner/tiny", &[]).fails_with(&["no model.safetensors", "PyTorch pickles"]);
}

#[test]
fn the_tokenizers_files_come_with_the_weights() {
    let hub = Hub::serving(repository());
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}";
    let extra = [
        ("chat_template.jinja", template),
        ("additional_chat_templates/tool_use.jinja", template),
        ("added_tokens.json", "{}"),
    ];
    hub.state().files.extend(extra.map(|(name, text)| (name.into(), text.into())));
    hub.generate("owner/tiny", &[]).exits(0);
    for (name, text) in extra {
        let path = hub.cached(&format!("snapshots/{COMMIT}/{name}"));
        assert_eq!(std::fs::read_to_string(path).unwrap(), text);
    }
}
