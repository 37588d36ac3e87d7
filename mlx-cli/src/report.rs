//! The flags of the commands that compare tensors.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use mlx_rs::atomic;
use mlx_rs::compare::{CompareOptions, Report};

use crate::html::Page;

/// How many tensors the page draws.
const PICTURES: usize = 6;

/// The tolerances, and `--html`.
#[derive(clap::Args)]
pub struct ReportArgs {
    /// Also fail on a suspect: a tensor within the limits whose error rounding does not explain
    #[arg(long)]
    strict: bool,

    /// Accept a tensor whose values match in another order of axes, or in another shape
    #[arg(long)]
    accept_layouts: bool,

    /// The least cosine similarity that passes [default: 0.9999, or 0.999 for 16-bit floats]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    min_cosine: Option<f64>,

    /// The greatest relative L2 error that passes [default: 1e-3, or 5e-2 for 16-bit floats]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    max_relative_l2: Option<f64>,

    /// The greatest difference in one element that passes [default: no limit]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    max_abs_diff: Option<f64>,

    /// Hold integers and booleans to these limits too, and not to equality
    #[arg(long)]
    inexact_integers: bool,

    /// Also write the report as one self-contained web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl ReportArgs {
    pub fn options<'a>(&self) -> CompareOptions<'a> {
        let mut options = CompareOptions::new()
            .strict(self.strict)
            .accept_layouts(self.accept_layouts)
            .exact_integers(!self.inexact_integers);
        if let Some(cosine) = self.min_cosine {
            options = options.min_cosine(cosine);
        }
        if let Some(error) = self.max_relative_l2 {
            options = options.max_relative_l2(error);
        }
        if let Some(difference) = self.max_abs_diff {
            options = options.max_abs_diff(difference);
        }
        options.difference_maps(if self.html.is_some() { PICTURES } else { 0 })
    }

    /// Writes the page, if one was asked for. `title` says what was compared with what.
    pub fn write_html(&self, report: &Report, title: &str) -> anyhow::Result<()> {
        let Some(path) = &self.html else { return Ok(()) };
        let page = Page { report, title }.to_string();
        // A link is written through, and may lead to a terminal or a pipe.
        if path.exists() && !path.is_file() {
            return fs::write(path, page).with_context(|| format!("writing {}", path.display()));
        }
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.clone());
        Ok(atomic::replace(&target, |file| Ok(file.write_all(page.as_bytes())?))?)
    }
}
