//! The cache, and sharing it with Python's huggingface_hub and with the first release.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, thread};

use super::server::Reply;
use super::stand_in::*;
use crate::language::data;

/// Caches the files that `wanted` accepts, as huggingface_hub does.
fn download_like_python(hub: &Hub, wanted: impl Fn(&str) -> bool) {
    let state = hub.state();
    let snapshot = hub.cached(&format!("snapshots/{}", state.commit));
    fs::create_dir_all(&snapshot).unwrap();
    for (name, bytes) in state.files.iter().filter(|(name, _)| wanted(name)) {
        let blob = format!("blobs/{}", etag(name, bytes));
        hub.put_in_cache(&blob, bytes);
        symlink(format!("../../{blob}"), snapshot.join(name)).unwrap();
    }
    hub.put_in_cache("refs/main", state.commit);
}

/// The first release wrote each file straight into the snapshot.
fn download_like_the_first_release(hub: &Hub) {
    for (name, bytes) in &hub.state().files {
        hub.put_in_cache(&format!("snapshots/{COMMIT}/{name}"), bytes);
    }
    hub.put_in_cache("refs/main", COMMIT);
}

fn change_the_readme(hub: &Hub) {
    let mut state = hub.state();
    state.commit = NEXT_COMMIT;
    state.files.insert("README.md".into(), "New".into());
}

#[test]
fn a_model_is_downloaded_once_and_then_needs_no_network() {
    let hub = Hub::serving(repository());
    let expected = hub.generate(data("llama3").to_str().unwrap(), &[]).exits(0).stdout;
    hub.generate("owner/tiny", &[("HF_HUB_OFFLINE", "1")])
        .fails_with(&["owner/tiny", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.log(), "");

    assert_eq!(hub.generate("owner/tiny", &[("HF_TOKEN", "secret")]).exits(0).stdout, expected);
    let log = hub.log();
    assert!(
        log.contains("Bearer secret") && log.contains("model-00002-of") && !log.contains("gguf"),
        "{log}"
    );
    for name in ["owner/tiny", &format!("owner/tiny@{COMMIT}")] {
        assert_eq!(hub.generate(name, &[]).exits(0).stdout, expected);
    }
    assert_eq!(hub.log(), "");
}

#[test]
fn processes_that_want_the_same_model_all_get_it() {
    let hub = Hub::serving(repository());
    let run = || hub.generate("owner/tiny", &[]).exits(0).stdout;
    let texts =
        thread::scope(|scope| [(); 3].map(|()| scope.spawn(run)).map(|run| run.join().unwrap()));
    assert!(texts.iter().all(|text| *text == texts[0]));
    assert_eq!(
        hub.log().matches(&format!("GET /owner/tiny/resolve/{COMMIT}/tokenizer.json")).count(),
        1
    );
}

#[test]
fn files_are_relative_links_to_blobs_named_by_their_etags() {
    let hub = Hub::serving(repository());
    hub.works(&[]);
    for name in ["config.json", SHARD] {
        let bytes = hub.state().files[name].clone();
        let (link, etag) = (hub.cached(&format!("snapshots/{COMMIT}/{name}")), etag(name, &bytes));
        assert_eq!(fs::read_link(&link).unwrap(), Path::new("../../blobs").join(&etag));
        assert!(fs::read(link).unwrap() == bytes);
        assert!(hub.cached(&format!("../.locks/models--owner--tiny/{etag}.lock")).exists());
    }
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
}

#[test]
fn a_new_commit_reuses_the_files_that_anyone_has_fetched() {
    let fetchers: [fn(&Hub); 4] = [
        |hub| hub.works(&[]),
        |hub| hub.works(&[("HF_HUB_DISABLE_SYMLINKS", "1")]),
        |hub| download_like_python(hub, |_| true),
        download_like_the_first_release,
    ];
    for fetch in fetchers {
        let hub = Hub::serving(repository());
        fetch(&hub);
        hub.works(OFFLINE);
        change_the_readme(&hub);
        download_like_python(&hub, |name| name == "README.md");
        hub.log();
        hub.works(&[]);
        assert_eq!(hub.downloads(), [""; 0]);
        assert!(hub.cached(&format!("snapshots/{NEXT_COMMIT}/{SHARD}")).exists());
    }
}

#[test]
fn links_can_be_done_without() {
    let hub = Hub::serving(repository());
    download_like_python(&hub, |name| name == SHARD);
    change_the_readme(&hub);
    hub.works(&[("HF_HUB_DISABLE_SYMLINKS", "1")]);
    assert!(!hub.log().contains(&format!("GET /stored/{SHARD}")));
    let snapshot = fs::read_dir(hub.cached(&format!("snapshots/{NEXT_COMMIT}"))).unwrap();
    assert!(snapshot.map(Result::unwrap).all(|entry| entry.file_type().unwrap().is_file()));
    assert!(hub.cached(&format!("snapshots/{COMMIT}/{SHARD}")).exists());
}

#[test]
fn what_was_fetched_still_works_offline_after_the_branch_moves() {
    let first = "owner/tiny/llama3.gguf";
    let fetchers: [fn(&Hub); 2] = [
        |hub| drop(hub.generate("owner/tiny/llama3.gguf", &[]).exits(0)),
        download_like_the_first_release,
    ];
    for fetch in fetchers {
        let hub = Hub::serving(repository());
        fetch(&hub);
        change_the_readme(&hub);
        let second = [&hub.state().files["llama3.gguf"], &[0; 32][..]].concat();
        hub.state().files.insert("second.gguf".into(), second);
        hub.generate("owner/tiny/second.gguf", &[]).exits(0);
        hub.generate(first, OFFLINE).exits(0);
        hub.generate(&format!("{first}@v2"), OFFLINE).fails_with(&["not cached"]);
        hub.fail(|_| Some(Reply::new(503, "").with("Retry-After", 0)));
        hub.generate(first, &[]).exits(0);
    }
}

#[test]
fn the_first_version_of_our_own_records_is_read() {
    let hub = Hub::serving(repository());
    download_like_python(&hub, |_| true);
    hub.put_in_cache(&format!("mlx-v1/files/{COMMIT}"), "config.json\ntokenizer.json");
    hub.works(&[]);
    assert_eq!(hub.log(), "");
    hub.put_in_cache("mlx-v1/refs/main", COMMIT);
    hub.put_in_cache("refs/main", NEXT_COMMIT);
    hub.works(OFFLINE);
}

#[test]
fn files_that_python_skipped_are_fetched_once_from_the_same_commit() {
    let hub = Hub::serving(repository());
    hub.state().files.insert("added_tokens.json".into(), "{}".into());
    download_like_python(&hub, |name| name != "added_tokens.json");
    hub.fail_times(1, COMMIT, Reply::hang_up());
    hub.works(&[]);
    assert_eq!(hub.log().matches("GET ").count(), 1);
    hub.works(&[]);
    assert_eq!(hub.downloads(), ["added_tokens.json"]);
    hub.works(&[]);
    assert_eq!(hub.log(), "");
}

#[test]
fn the_first_releases_cache_needs_no_network_and_its_bad_files_are_replaced() {
    let hub = Hub::serving(repository());
    download_like_the_first_release(&hub);
    hub.works(&[]);
    assert_eq!(hub.log(), "");
    for name in ["config.json", "tokenizer.json", INDEX, SHARD] {
        let half = hub.state().files[name][..100].to_vec();
        for bad in [PAGE.into(), half] {
            let path = format!("snapshots/{COMMIT}/{name}");
            download_like_the_first_release(&hub);
            hub.put_in_cache(&path, bad);
            hub.works(&[]);
            assert_eq!(hub.downloads(), [name]);
            fs::remove_dir_all(hub.cached("")).unwrap();
        }
    }
}

#[test]
fn a_download_that_the_first_release_began_is_continued() {
    let hub = Hub::serving(repository());
    let start = hub.state().files[SHARD][..1234].to_vec();
    hub.put_in_cache(&format!("blobs/{COMMIT}-{SHARD}.incomplete"), start);
    hub.works(&[]);
    assert!(hub.log().contains("bytes=1234-"));
}
