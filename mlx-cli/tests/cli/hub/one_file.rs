//! `mlx_lm::fetch_file`.

use std::fs;

use mlx_lm::fetch_file;
use mlx_rs::ErrorKind;

use super::stand_in::*;
use crate::support::{assert_error, is_child, this_test};

/// The client reads the environment, so the test runs itself again with the stand-in's.
#[test]
fn any_file_of_any_repository_can_be_fetched() {
    let (file, bytes) = ("voices/en/a.bin", vec![7; CUT + 1]);
    if is_child() {
        let mut seen = Vec::new();
        let path = fetch_file("owner/tiny@v1", file, |part| seen.push((part.done(), part.total())));
        assert!(fs::read(path.as_ref().unwrap()).unwrap() == bytes);
        let size = bytes.len() as u64;
        assert_eq!((seen[0], seen[seen.len() - 1]), ((0, size), (size, size)));
        let again = fetch_file("owner/tiny@v1", file, |_| panic!("it is cached"));
        assert_eq!(again.unwrap(), path.unwrap());
        return assert_error(
            fetch_file("owner/tiny", "b.bin", |_| {}),
            &["owner/tiny", "no b.bin"],
        );
    }
    let hub =
        Hub::serving(Files::from([(file.into(), bytes), ("config.json".into(), "{}".into())]));
    hub.run(this_test(), &[]).exits(0);
    assert_eq!(hub.downloads(), [file]);
}

#[test]
fn a_name_that_could_leave_the_cache_is_refused() {
    let names = [("tiny", "a"), ("owner/../a", "a"), ("owner/tiny/a.gguf", "a")];
    let files = ["", "../a", "/a", "a?b"].map(|file| ("owner/tiny", file));
    for (repository, file) in names.into_iter().chain(files) {
        let error = fetch_file(repository, file, |_| {}).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    }
}
