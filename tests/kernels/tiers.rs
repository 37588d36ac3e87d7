//! Each set of kernels that this machine can run, and MLX's own beside them.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, ensure};
use fastrand::Rng;
use mlx_rs::cpu::{self, Kernels};
use mlx_rs::ops::Quantization;
use mlx_rs::prelude::*;

use crate::attention::{SCALE, attend};
use crate::check::{
    CHANCE, FLOATS, Truth, rms_error, rounded, softmax, values_of, with_our_kernels,
};
use crate::elementwise::FUNCTIONS;
use crate::layers::{EPSILON, normalized, rotated};
use crate::products::product;
use crate::quantized::Weights;
use crate::sample::Sample;
use crate::summation;
use crate::support::{is_child, isolated_with, run_with_deadline, skip, this_test};

const PATIENCE: Duration = Duration::from_secs(1200);

#[test]
fn everything_passes_on_avx2_too() -> Result<()> {
    if cpu::kernels() != Kernels::Avx512 {
        skip(&format!("the other tests already run the {} kernels", cpu::kernels()));
        return Ok(());
    }
    let mut suite = Command::new(env::current_exe()?);
    suite.args(["--skip", "older_processors"]).env("MLX_RS_CPU_KERNELS", "avx2");
    let (status, output) = run_with_deadline(&mut suite, PATIENCE);
    ensure!(status.success() && output.contains("already run the avx2 kernels"), "{output}");
    Ok(())
}

#[test]
fn older_processors_fall_back() -> Result<()> {
    if Command::new("qemu-x86_64").arg("--version").output().is_err() {
        skip("qemu-x86_64 is not installed");
        return Ok(());
    }
    let models = [("Nehalem", "stock"), ("IvyBridge", "stock"), ("Haswell", "avx2")];
    let check = || {
        let rng = &mut Rng::with_seed(0);
        let x = Sample::plain(rng, &[12, 64], Dtype::Bfloat16)?;
        let y = fast::rms_norm(&x.array.matmul(&x.array.t()?)?, None, EPSILON)?.softmax(-1)?;
        // A vector is most like itself.
        ensure!(y.argmax(-1)?.to_vec::<u32>()? == Vec::from_iter(0..12));
        ensure!(cpu::kernels().to_string() == env::var("EXPECTED_KERNELS")?);
        Ok(())
    };
    if is_child() {
        return Device::cpu().scope(check);
    }
    with_our_kernels(|| {
        for (model, kernels) in models {
            let (test, mut emulated) = (this_test(), Command::new("qemu-x86_64"));
            emulated.args(["-cpu", model]).arg(env::current_exe()?).args(test.get_args());
            emulated.envs(test.get_envs().filter_map(|(name, value)| Some((name, value?))));
            emulated.env("EXPECTED_KERNELS", kernels).env_remove("MLX_RS_CPU_KERNELS");
            isolated_with(&mut emulated, check);
        }
        Ok(())
    })
}

type Errors = BTreeMap<String, f64>;

/// The error of each kernel on fixed inputs, and that of a plain model for those that replace a BLAS.
fn errors() -> Result<(Errors, Errors)> {
    let (rng, mut errors, mut models) = (&mut Rng::with_seed(0), Errors::new(), Errors::new());
    for dtype in FLOATS {
        let mut note = |name: &str, found: Array, truths: Vec<Truth>| {
            errors.insert(format!("{name} {dtype}"), rms_error(values_of(&found)?, &truths));
            anyhow::Ok(())
        };
        let mut note_model = |name: &str, found: &[f64], truths: &[Truth]| {
            let found = found.iter().map(|&value| rounded(value, dtype)).collect();
            models.insert(format!("{name} {dtype}"), rms_error(found, truths));
        };
        let exactly =
            |values: Vec<f64>| values.into_iter().map(|x| Truth::within(0.0, x)).collect();
        let Sample { array: x, values } = Sample::plain(rng, &[32, 1024], dtype)?;
        let rows = || values.chunks(1024);
        for function in FUNCTIONS {
            let truths = exactly(values.iter().copied().map(function.exact).collect());
            note(function.name, (function.kernel)(&x)?, truths)?;
        }
        note("sum", x.sum(-1)?, rows().map(|row| Truth::sum(row.to_vec())).collect())?;
        note("softmax", x.softmax(-1)?, exactly(rows().flat_map(softmax).collect()))?;
        let norms = |centered| rows().flat_map(|row| normalized(row, centered)).collect();
        note("rms_norm", fast::rms_norm(&x, None, EPSILON)?, norms(false))?;
        note("layer_norm", fast::layer_norm(&x, None, None, EPSILON)?, norms(true))?;

        let turned = rows().enumerate().flat_map(|(position, row)| {
            let angles =
                (0..512).map(|pair| position as f64 / 1e4f64.powf(f64::from(pair) / 512.0));
            rotated(row, &Vec::from_iter(angles), false)
        });
        note("rope", fast::rope(&x.expand_dims([0])?, 1024, 0, ())?, turned.collect())?;
        let (heads, few) = (x.get(..2)?.reshape([1, 1, 128, 16])?, &values[..2048]);
        let read = few.chunks(16).flat_map(|query| attend(query, [few, few], None, |_, x| x));
        let found = fast::scaled_dot_product_attention(&heads, &heads, &heads, SCALE, ())?;
        let truths = Vec::from_iter(read);
        let model = few.chunks(16).flat_map(|query| summation::attention(query, few));
        note_model("attention", &Vec::from_iter(model), &truths);
        note("attention", found, truths)?;

        let w = Sample::plain(rng, &[1024, 96], dtype)?;
        for (count, order) in [(2, summation::THIN), (16, summation::LARGE)] {
            let (x, values) = (x.get(..count)?, &values[..count * 1024]);
            let (name, truths) = (format!("matmul of {count}"), product(values, &w.values, 1024));
            let model = order.product(values, &w.values, 1024);
            let transposed = w.array.t()?.contiguous()?.t()?;
            for (name, w) in [(&name, &w.array), (&format!("transposed {name}"), &transposed)] {
                note_model(name, &model, &truths);
                note(name, x.matmul(w)?, truths.clone())?;
            }
            for bits in [4, 8] {
                let w = Weights::new(rng, Quantization::affine(64, bits)?, [1, 32, 1024], dtype)?;
                note(
                    &format!("{bits}-bit {name}"),
                    w.matmul(&x, true)?,
                    w.product(values, 0, true),
                )?;
            }
        }
    }
    Ok((errors, models))
}

#[test]
fn no_kernel_is_less_accurate_than_the_one_it_replaces() -> Result<()> {
    if let Some(path) = env::var_os("STOCK_ERRORS") {
        ensure!(cpu::kernels() == Kernels::Stock);
        return Ok(fs::write(path, serde_json::to_vec(&Device::cpu().scope(errors)?.0)?)?);
    }
    with_our_kernels(|| {
        let file = tempfile::NamedTempFile::new()?;
        let mut stock = this_test();
        stock.env("MLX_RS_CPU_KERNELS", "stock").env("STOCK_ERRORS", file.path());
        let (status, output) = run_with_deadline(&mut stock, PATIENCE);
        ensure!(status.success(), "{output}");
        let mut limits: Errors = serde_json::from_slice(&fs::read(file.path())?)?;
        let (mut worse, models) = errors()?;
        limits.extend(models);
        worse.retain(|name, error| *error > CHANCE * limits[name]);
        let ratios = Vec::from_iter(worse.iter().map(|(name, error)| (name, error / limits[name])));
        ensure!(ratios.is_empty(), "errors, as multiples of MLX's or the model's: {ratios:?}");
        Ok(())
    })
}
