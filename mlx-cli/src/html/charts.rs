//! The page's drawings, as inline SVG.

use std::fmt::{self, Formatter, Write};

use mlx_rs::compare::{Comparison, DifferenceMap, Report};

use super::{Text, outcome};

const WIDTH: f64 = 1000.0;
const LEFT: f64 = 64.0;
const TOP: f64 = 34.0;
const BOTTOM: f64 = 224.0;
/// How far below the logarithmic scale an error of zero lies, and above it one with no size.
const MARGIN: f64 = 20.0;
const SHADES: usize = 16;

/// A logarithmic scale between two powers of ten.
struct Scale {
    low: i32,
    high: i32,
}

impl Scale {
    fn around(values: impl Iterator<Item = f64>) -> Self {
        let exponents = values.filter(|value| value.is_normal()).map(f64::log10);
        let (low, high) =
            exponents.fold((-3.0f64, -3.0f64), |(low, high), x| (low.min(x), high.max(x)));
        let low = low.floor().max(-18.0) as i32;
        Self { low, high: (high.ceil().min(9.0) as i32).max(low + 1) }
    }

    fn y(&self, value: f64) -> f64 {
        let up = (value.log10() - f64::from(self.low)) / f64::from(self.high - self.low);
        match value {
            0.0 => BOTTOM + MARGIN,
            f64::INFINITY => TOP - MARGIN,
            _ => BOTTOM - up.clamp(0.0, 1.0) * (BOTTOM - TOP),
        }
    }
}

/// The error as it is drawn: infinite for a tensor that is missing, misshapen or not finite.
fn error(tensor: &Comparison) -> f64 {
    let metrics = tensor.metrics().filter(|_| tensor.problem().is_none());
    metrics.map_or(f64::INFINITY, |metrics| metrics.relative_l2())
}

pub fn errors(f: &mut Formatter<'_>, report: &Report) -> fmt::Result {
    let tensors = report.tensors();
    let limit = |tensor: &Comparison| tensor.tolerance().max_relative_l2();
    let scale = Scale::around(tensors.iter().flat_map(|tensor| [error(tensor), limit(tensor)]));
    let step = (WIDTH - LEFT) / tensors.len() as f64;
    let x = |position: usize| LEFT + (position as f64 + 0.5) * step;

    let (height, label) = (BOTTOM + 46.0, "Relative L2 error of each tensor");
    writeln!(f, r#"<svg class="errors" viewBox="0 0 {WIDTH} {height}" aria-label="{label}">"#)?;
    let powers = (scale.low..=scale.high).step_by((scale.high - scale.low) as usize / 10 + 1);
    let ticks = powers.map(|power| (10f64.powi(power), format!("1e{power}")));
    let unmeasured = tensors.iter().any(|tensor| error(tensor).is_infinite());
    let ends =
        [(0.0, "0".into())].into_iter().chain(unmeasured.then(|| (f64::INFINITY, "n/a".into())));
    for (value, text) in ticks.chain(ends) {
        let (y, end) = (scale.y(value), LEFT - 8.0);
        write!(f, r#"<path class="grid" d="M{LEFT} {y:.1}H{WIDTH}"/>"#)?;
        writeln!(f, r#"<text x="{end}" y="{y:.1}" dy="4" text-anchor="end">{text}</text>"#)?;
    }

    let (mut limits, mut trend) =
        (format!("M{LEFT} {:.1}", scale.y(tensors.first().map_or(0.0, limit))), String::new());
    for (position, tensor) in tensors.iter().enumerate() {
        write!(limits, "V{:.1}H{:.1}", scale.y(limit(tensor)), x(position) + step / 2.0)?;
        write!(trend, "{:.1},{:.1} ", x(position), scale.y(error(tensor)))?;
    }
    writeln!(f, r#"<path class="limit" d="{limits}"/><polyline class="trend" points="{trend}"/>"#)?;

    let divergence = tensors.iter().position(|tensor| !tensor.passed());
    let suspect =
        tensors.iter().position(Comparison::is_suspect).filter(|&n| Some(n) != divergence);
    // The two labels go at opposite ends of their lines, where they cannot overlap.
    let marks =
        [(divergence, "fail", "divergence", height - 4.0), (suspect, "suspect", "suspect", 10.0)];
    for (position, class, label, y) in marks {
        let Some(position) = position else { continue };
        let (x, name) = (x(position), Text(tensors[position].name()));
        let (anchor, shift) = if x < WIDTH / 2.0 { ("start", 6) } else { ("end", -6) };
        write!(f, r#"<path class="first {class}" d="M{x:.1} 0V{height}"/>"#)?;
        write!(
            f,
            r#"<text class="{class}" x="{x:.1}" dx="{shift}" y="{y}" text-anchor="{anchor}">"#
        )?;
        writeln!(f, "first {label}: {name}</text>")?;
    }

    let radius = (step / 2.0).clamp(1.5, 4.5);
    for (position, tensor) in tensors.iter().enumerate() {
        let (x, y, number) = (x(position), scale.y(error(tensor)), position + 1);
        let detail = tensor.problem().unwrap_or_else(|| format!("{:.2e}", error(tensor)));
        let (class, name, detail) = (outcome(tensor), Text(tensor.name()), Text(&detail));
        write!(f, r##"<a href="#t{number}" tabindex="-1"><title>{name}: {detail}</title>"##)?;
        writeln!(f, r#"<circle class="{class}" cx="{x:.1}" cy="{y:.1}" r="{radius:.1}"/></a>"#)?;
    }
    writeln!(
        f,
        r#"</svg><p class="key">The dashed line is the limit. Each point leads to its row.</p>"#
    )
}

pub fn heat_map(f: &mut Formatter<'_>, map: &DifferenceMap) -> fmt::Result {
    // One path for each shade keeps the page small. The last is for values that are not finite.
    let mut paths = vec![String::new(); SHADES + 2];
    for (y, row) in map.rows().enumerate() {
        for (x, &cell) in row.iter().enumerate().filter(|&(_, &cell)| cell > 0.0) {
            let shade = (cell / map.limit() * SHADES as f64).ceil() as usize;
            write!(paths[shade.min(SHADES + 1)], "M{x} {y}h1v1h-1z")?;
        }
    }
    let (height, width) = (map.rows().len(), map.rows().next().map_or(0, <[f64]>::len));
    write!(f, r#"<svg class="heat" viewBox="0 0 {width} {height}" preserveAspectRatio="none" "#)?;
    write!(f, r#"role="img" aria-label="Heat map of the differences">"#)?;
    for (shade, path) in paths.iter().enumerate().filter(|(_, path)| !path.is_empty()) {
        match shade as f64 / SHADES as f64 {
            opacity @ ..=1.0 => write!(f, r#"<path opacity="{opacity}" d="{path}"/>"#)?,
            _ => write!(f, r#"<path class="lost" d="{path}"/>"#)?,
        }
    }
    let lost = if paths[SHADES + 1].is_empty() { "" } else { ", <b></b> NaN or inf" };
    write!(f, r#"</svg><p class="key"><span>across: last axis; down: the others</span>"#)?;
    writeln!(f, "<span>0 <i></i> {:.1e}{lost}</span></p>", map.limit())
}

pub fn histogram(f: &mut Formatter<'_>, map: &DifferenceMap) -> fmt::Result {
    let (counts, limit) = (map.histogram(), map.limit());
    let height = |count: usize| (count as f64).ln_1p();
    let tallest = height(counts.iter().copied().fold(1, usize::max));
    write!(f, r#"<svg class="bars" viewBox="0 0 {} 1" preserveAspectRatio="none" "#, counts.len())?;
    write!(f, r#"role="img" aria-label="Histogram of the differences">"#)?;
    for (x, &count) in counts.iter().enumerate().filter(|&(_, &count)| count > 0) {
        let top = 1.0 - height(count) / tallest;
        write!(f, r#"<path d="M{x}.08 1V{top:.3}h.84V1z"><title>{count}</title></path>"#)?;
    }
    write!(f, r#"</svg><p class="key"><span>&minus;{limit:.1e}</span>"#)?;
    writeln!(f, "<span>actual &minus; expected, log count</span><span>{limit:.1e}</span></p>")
}
