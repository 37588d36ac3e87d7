//! A report as text.

use std::fmt::{self, Display, Formatter};

use super::{Comparison, Report};
use crate::io::text::{Few, printable};

/// A longer name pushes its own row out of line, and no other.
const WIDEST_NAME: usize = 72;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.tensors().iter().map(|tensor| printable(tensor.name())).collect();
        let width =
            names.iter().map(|name| name.chars().count()).fold(6, usize::max).min(WIDEST_NAME);
        let [cosine, relative, largest] = ["cosine", "rel. L2", "max diff"];
        writeln!(f, "      {:width$}  {cosine:>11}  {relative:>9}  {largest:>9}", "tensor")?;
        for (tensor, name) in self.tensors().iter().zip(&names) {
            let outcome = match (tensor.passed(), tensor.is_suspect()) {
                (false, _) => "FAIL",
                (true, true) => "ok? ",
                (true, false) => "ok  ",
            };
            write!(f, "{outcome}  {name:width$}")?;
            if let Some(m) = tensor.metrics() {
                write!(
                    f,
                    "  {:11.8}  {:9.2e}  {:9.2e}",
                    m.cosine(),
                    m.relative_l2(),
                    m.max_abs_diff()
                )?;
            }
            if let notes @ [_, ..] = &tensor.notes()[..] {
                write!(f, "  {}", notes.join("; "))?;
            }
            writeln!(f)?;
        }

        writeln!(f)?;
        if !self.unchecked().is_empty() {
            writeln!(f, "Not in the reference, so not checked: {}", Few(self.unchecked()))?;
        }
        let total = self.tensors().len();
        let failed = self.tensors().iter().filter(|tensor| !tensor.passed()).count();
        let divergence = self.first_divergence();
        match divergence {
            Some(first) => {
                write!(f, "Failed: {failed} of {total} tensors differ. The first is {first}")?;
            }
            None => write!(f, "Passed: {total} of {total} tensors match.")?,
        }
        let suspects: Vec<_> = self.tensors().iter().filter(|t| t.is_suspect()).collect();
        let Some(first) = suspects.first() else { return Ok(()) };
        if divergence.is_none_or(|divergence| divergence.name() != first.name()) {
            write!(f, "\n\nThe first suspect, with more error than rounding explains, is {first}")?;
        }
        if let [_, others @ ..] = &suspects[..]
            && !others.is_empty()
        {
            let names: Vec<_> = others.iter().map(|tensor| tensor.name()).collect();
            write!(f, "\n\nOther suspects: {}", Few(&names))?;
        }
        Ok(())
    }
}

/// The name, and then one indented line for each fact.
impl Display for Comparison {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(self.name()))?;
        let mut line = |label: &str, text: &dyn Display| write!(f, "\n  {label:<13} {text}");
        let expected = format!("{}{:?}", printable(self.expected_type()), self.expected_shape());
        if let Some((stored, shape)) = self.actual_type().zip(self.actual_shape()) {
            line("actual", &format_args!("{}{shape:?}", printable(stored)))?;
        }
        line("expected", &expected)?;
        if let Some(problem) = self.problem() {
            line("problem", &problem)?;
        }
        if let Some(layout) = self.layout() {
            line("layout", layout)?;
        }
        if let Some(m) = self.metrics() {
            line("needs", &self.tolerance())?;
            line(
                "has",
                &format_args!("cosine {:.8}, relative L2 {:.3e}", m.cosine(), m.relative_l2()),
            )?;
            if self.is_suspect() {
                let limit = self.rounding_limit();
                line("suspect", &format_args!("rounding explains a relative L2 of {limit:.1e}"))?;
            }
            let (euclidean, manhattan) = (m.euclidean(), m.manhattan());
            line(
                "distance",
                &format_args!("Euclidean {euclidean:.3e}, Manhattan {manhattan:.3e}"),
            )?;
            let (least, most) = (m.min_abs_diff(), m.max_abs_diff());
            line("differences", &format_args!("from {least:.3e} to {most:.3e}"))?;
            if let Some((index, (actual, expected))) = m.worst_index().zip(m.worst_values()) {
                line(
                    "worst",
                    &format_args!("at {index:?}: {actual:.7e}, expected {expected:.7e}"),
                )?;
            }
        }
        if let Some(cause) = self.cause() {
            line("likely cause", cause)?;
        }
        self.hint().map_or(Ok(()), |hint| line("hint", hint))
    }
}
