//! Servers and networks that fail.

use std::fs;

use super::server::Reply;
use super::stand_in::*;

fn assert_not_cached(hub: &Hub, name: &str) {
    let blob = etag(name, &hub.state().files[name]);
    for path in [format!("snapshots/{COMMIT}/{name}"), format!("blobs/{blob}")] {
        assert!(hub.cached(&path).symlink_metadata().is_err(), "{path}");
    }
}

#[test]
fn one_failure_of_any_request_is_retried() {
    let replies = [
        Reply::new(429, ""),
        Reply::new(503, "").with("Retry-After", "Sun, 06 Nov 1994 08:49:37 GMT"),
        Reply::hang_up(),
        Reply::new(200, PAGE),
        Reply::without_length(200, PAGE),
    ];
    for reply in replies {
        let hub = Hub::serving(repository());
        let mut steps = vec![("GET", "/main"), ("HEAD", "/config.json"), ("GET", SHARD)];
        hub.fail(move |request| {
            let is_next = |&(method, ending): &(&str, &str)| {
                request.0.starts_with(method) && request.path().ends_with(ending)
            };
            steps.remove(steps.iter().position(is_next)?);
            Some(reply.clone())
        });
        hub.works(&[]);
    }
}

#[test]
fn retries_and_waits_are_limited() {
    let hub = Hub::serving(repository());
    hub.fail(|_| Some(Reply::new(429, r#"{"error": "Slow down"}"#).with("Retry-After", 0)));
    hub.generate("owner/tiny", &[]).fails_with(&["429", "Slow down", "after 4 retries"]);
    assert_eq!(hub.log().matches("GET ").count(), 5);

    for (name, value) in [("Retry-After", "61"), ("RateLimit", "\"api\";r=0;t=61")] {
        hub.fail(move |_| Some(Reply::new(429, "").with(name, value)));
        hub.generate("owner/tiny", &[]).fails_with(&["429", "try again in 61 seconds"]);
        assert_eq!(hub.log().matches("GET ").count(), 1);
    }

    hub.fail(|_| Some(Reply::new(302, "").with("Location", "/again")));
    hub.generate("owner/tiny", &[]).fails_with(&["redirected more than 10 times"]);
}

#[test]
fn the_wait_that_a_server_asks_for_is_kept() {
    let hub = Hub::serving(repository());
    let mut first = None;
    hub.fail(move |_| {
        let is_early = first.get_or_insert_with(std::time::Instant::now).elapsed().as_secs() < 1;
        is_early.then(|| Reply::new(429, "").with("Retry-After", 1))
    });
    hub.works(&[]);
    assert_eq!(hub.log().matches("/revision/main").count(), 2);
}

#[test]
fn a_file_with_wrong_contents_never_enters_the_cache() {
    for name in ["tokenizer.json", SHARD] {
        let right = repository()[name].clone();
        let mut flipped = right.clone();
        flipped[right.len() / 2] ^= 1;
        let too_long = Reply::without_length(200, [&right[..], b" "].concat());
        for (reply, cause) in [(Reply::new(200, flipped), "hash"), (too_long, "should have")] {
            let hub = Hub::serving(repository());
            hub.fail_times(3, name, reply);
            hub.generate("owner/tiny", &[]).fails_with(&[name, cause]);
            assert_not_cached(&hub, name);
            hub.works(&[]);
        }
    }
}

#[test]
fn a_short_body_is_continued_even_if_it_has_no_length() {
    let hub = Hub::serving(repository());
    let start = hub.state().files[SHARD][..1234].to_vec();
    hub.fail_times(1, SHARD, Reply::without_length(200, start));
    hub.works(&[]);
    assert!(hub.log().contains("bytes=1234-"));
}

#[test]
fn a_mirror_without_hashes_works_and_its_bad_files_are_still_refused() {
    for name in ["tokenizer.json", SHARD] {
        let short = Reply::without_length(200, &repository()[name][..1234]);
        for reply in [Reply::new(200, PAGE), short] {
            let hub = Hub::serving(repository());
            hub.state().has_hashes = false;
            hub.fail_times(2, name, reply);
            hub.generate("owner/tiny", &[]).fails_with(&[name, "wrong file"]);
            assert_not_cached(&hub, name);
            hub.fail(|request| request.0.starts_with("HEAD").then(|| Reply::new(405, "")));
            hub.works(&[]);
        }
    }
}

#[test]
fn a_download_that_failed_goes_on_from_where_it_stopped() {
    let hub = Hub::serving(repository());
    let unsized_page = Reply::without_length(200, PAGE).with("Content-Type", "text/html");
    let mut replies = [Reply::new(200, PAGE), unsized_page, Reply::new(404, "")].into_iter();
    hub.fail(move |request| {
        if request.is_get(SHARD) && request.range_start().is_some() { replies.next() } else { None }
    });
    hub.generate("owner/tiny", &[]).fails_with(&[SHARD, "404"]);
    let partial = format!("blobs/{}.incomplete", etag(SHARD, &hub.state().files[SHARD]));
    assert!(fs::read(hub.cached(&partial)).unwrap() == hub.state().files[SHARD][..CUT]);
    hub.log();
    hub.works(&[]);
    let log = hub.log();
    let count = |text| log.matches(text).count();
    assert!(count("GET /stored/") > 0 && count("model-00001") == 0, "{log}");
    assert_eq!(count("range: "), 2 * count("GET /stored/"), "{log}");
}

#[test]
fn a_transfer_that_stalls_is_continued() {
    let hub = Hub::serving(repository());
    hub.fail_times(1, SHARD, Reply::new(200, &repository()[SHARD][..]).stalling_after(1234));
    hub.works(&[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]);
    assert!(hub.log().contains("bytes=1234-"));
}

#[test]
fn a_silent_server_is_given_up_on() {
    let hub = Hub::serving(Files::new());
    let _blocks_the_server = hub.state();
    hub.generate("owner/tiny", &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]).fails_with(&["timed out"]);
}
