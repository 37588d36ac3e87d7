//! Makes the Rust blocks of the manual into doc tests.

/// Gives rustdoc each page, by its path from the root of the repository.
macro_rules! pages {
    ($($name:ident = $path:literal,)+) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $name {}
        )+

        #[cfg(test)]
        const PAGES: &[&str] = &[$($path),+];
    };
}

pages! {
    readme = "README.md",
    contributing = "CONTRIBUTING.md",
    architecture = "docs/architecture.md",
    new_architecture = "docs/adding-an-architecture.md",
    arrays = "docs/arrays.md",
    building = "docs/building.md",
    cli = "docs/cli.md",
    cpu = "docs/cpu.md",
    cuda = "docs/cuda.md",
    debugging_a_port = "docs/debugging-a-port.md",
    distributed = "docs/distributed.md",
    language_models = "docs/language-models.md",
    nn = "docs/nn.md",
    numerics = "docs/numerics.md",
    performance = "docs/performance.md",
    python_names = "docs/python-names.md",
    scheduler = "docs/scheduler.md",
    serving = "docs/serving.md",
    threads = "docs/threads.md",
    training = "docs/training.md",
    transforms = "docs/transforms.md",
    weights = "docs/weights.md",
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::PAGES;

    const ROOT: &str = env!("CARGO_MANIFEST_DIR");

    #[test]
    fn every_page_is_included() {
        for folder in ["", "docs"] {
            for entry in fs::read_dir(Path::new(ROOT).join(folder)).unwrap() {
                let page = Path::new(folder).join(entry.unwrap().file_name());
                let page = page.to_str().unwrap();
                assert!(!page.ends_with(".md") || PAGES.contains(&page), "add {page} to `pages!`");
            }
        }
    }

    #[test]
    fn no_block_is_ignored() {
        for page in PAGES {
            let text = fs::read_to_string(Path::new(ROOT).join(page)).unwrap();
            for fence in text.lines().filter(|line| line.trim_start().starts_with("```")) {
                assert!(!fence.contains("ignore"), "{page} has {fence}; use `no_run`");
            }
        }
    }
}
