//! A comparison as one web page that needs no other file and no network.

mod charts;

use std::fmt::{self, Display, Formatter, Write};

use mlx_rs::compare::{Comparison, Metrics, Report};

use crate::terminal;

pub struct Page<'a> {
    pub report: &'a Report,
    /// What was compared with what.
    pub title: &'a str,
}

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (title, style) = (Text(self.title), include_str!("page.css"));
        writeln!(
            f,
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
<p class="subject">{title}</p>"#
        )?;
        self.verdict(f)?;
        writeln!(f, r#"<h2>Relative L2 error, in execution order</h2><div class="wide">"#)?;
        charts::errors(f, self.report)?;
        writeln!(f, "</div>")?;
        self.pictures(f)?;
        self.table(f)?;
        writeln!(f, "<script>{}</script>\n</html>", include_str!("sort.js"))
    }
}

impl Page<'_> {
    fn verdict(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let total = self.report.tensors().len();
        let divergence = self.report.first_divergence();
        if let Some(first) = divergence {
            let failed = self.report.tensors().iter().filter(|tensor| !tensor.passed()).count();
            let name = Text(first.name());
            writeln!(f, r#"<h1>First divergence: <code class="fail">{name}</code></h1>"#)?;
            write!(f, "<p>{failed} of {total} tensors differ.")?;
            findings(f, first)?;
        } else {
            writeln!(f, r#"<h1 class="pass">{total} of {total} tensors match</h1>"#)?;
        }
        match self.report.first_suspect() {
            Some(first) if divergence.is_none_or(|other| other.name() != first.name()) => {
                let name = Text(first.name());
                writeln!(f, r#"<h1>First suspect: <code class="suspect">{name}</code></h1>"#)?;
                write!(f, "<p>Its error is more than rounding explains.")?;
                findings(f, first)
            }
            _ => Ok(()),
        }
    }

    fn pictures(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let tensors = self.report.tensors().iter();
        let drawn: Vec<_> =
            tensors.filter_map(|t| Some((t, t.metrics()?, t.difference_map()?))).collect();
        if drawn.is_empty() {
            return Ok(());
        }
        writeln!(f, r#"<h2>Where the worst tensors differ</h2><div class="cards">"#)?;
        for (tensor, metrics, map) in drawn {
            let (class, name, shape) =
                (outcome(tensor), Text(tensor.name()), tensor.expected_shape());
            write!(f, r#"<figure><figcaption><code class="{class}">{name}</code> {shape:?}<br>"#)?;
            if let Some((index, (actual, expected))) =
                metrics.worst_index().zip(metrics.worst_values())
            {
                write!(f, "Worst at {index:?}: {actual:.4e}, expected {expected:.4e}")?;
            }
            writeln!(f, "</figcaption>")?;
            charts::heat_map(f, map)?;
            charts::histogram(f, map)?;
            writeln!(f, "</figure>")?;
        }
        writeln!(f, "</div>")
    }

    fn table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, r#"<h2>Every tensor</h2><div class="wide"><table><thead><tr>"#)?;
        let heads =
            ["#", "Tensor", "Result", "Shape", "Types", "Cosine", "Rel. L2", "Max diff", "Notes"];
        for head in heads {
            write!(f, "<th><button>{head}</button></th>")?;
        }
        writeln!(f, "</tr></thead><tbody>")?;
        for (position, tensor) in self.report.tensors().iter().enumerate() {
            row(f, position + 1, tensor)?;
        }
        writeln!(f, "</tbody></table></div>")?;
        if let names @ [_, ..] = self.report.unchecked() {
            let names = Text(&names.join(", ")).to_string();
            writeln!(f, "<p>Not in the reference, so not checked: <code>{names}</code></p>")?;
        }
        Ok(())
    }
}

/// Ends a paragraph about `tensor` with what is known of its mistake.
fn findings(f: &mut Formatter<'_>, tensor: &Comparison) -> fmt::Result {
    let facts = [
        ("Problem", tensor.problem()),
        ("Likely cause", tensor.cause().map(ToString::to_string)),
        ("Hint", tensor.hint().map(ToString::to_string)),
    ];
    for (label, text) in facts {
        if let Some(text) = text {
            write!(f, " {label}: <strong>{}</strong>.", Text(&text))?;
        }
    }
    writeln!(f, "</p>")
}

fn row(f: &mut Formatter<'_>, number: usize, tensor: &Comparison) -> fmt::Result {
    let (result, name, shape) = (outcome(tensor), Text(tensor.name()), tensor.expected_shape());
    let (actual, expected) =
        (Text(tensor.actual_type().unwrap_or("-")), Text(tensor.expected_type()));
    write!(f, r#"<tr id="t{number}"><td data-value="{number}">{number}<td><code>{name}</code>"#)?;
    write!(f, r#"<td class="{result}">{result}<td>{shape:?}<td>{actual} / {expected}"#)?;
    // A tensor with no metrics sorts as the worst.
    match tensor.metrics().map(Metrics::cosine) {
        Some(cosine) => write!(f, r#"<td data-value="{cosine}">{cosine:.8}"#)?,
        None => write!(f, r#"<td data-value="-2">"#)?,
    }
    for error in [Metrics::relative_l2, Metrics::max_abs_diff] {
        match tensor.metrics().map(error) {
            Some(error) => write!(f, r#"<td data-value="{:e}">{error:.2e}"#, error.min(f64::MAX))?,
            None => write!(f, r#"<td data-value="Infinity">"#)?,
        }
    }
    writeln!(f, "<td>{}</tr>", Text(&tensor.notes().join("; ")))
}

fn outcome(tensor: &Comparison) -> &'static str {
    match (tensor.passed(), tensor.is_suspect()) {
        (false, _) => "fail",
        (true, true) => "suspect",
        (true, false) => "pass",
    }
}

/// Shows as the text that it is, in an element or in a quoted attribute.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        terminal::escape(self.0).chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(character)),
            _ => f.write_char(character),
        })
    }
}
