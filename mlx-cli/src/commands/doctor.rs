//! `mlx doctor`

use std::fmt::Write;

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use mlx_rs::backend::{self, Source};
use mlx_rs::{Array, Device, Property, cpu, memory};
use serde_json::{Map, Value, json};

use crate::output::Report;

/// What the build chose, and why.
const BUILD: &str = env!("MLX_BUILD");

/// What older versions of MLX get wrong in spite of our guards, after the first version that is right.
const MLX_FAULTS: &[([u32; 3], &str)] = &[
    (
        [0, 32, 4],
        "Some transposed, split or overlapping views give wrong values, or overrun a buffer",
    ),
    ([0, 32, 4], "Arrays of more than 2^31 elements give wrong values, or crash"),
    ([0, 32, 4], "A mixed second derivative of a transposed convolution can be zero"),
    ([0, 32, 4], "The gradients of complex cos, sqrt and the inverse functions have a wrong sign"),
    ([0, 32, 4], "compile merges irfft at two lengths, and fails on some constant gradients"),
    ([0, 32, 4], "unique, stft and istft are missing"),
    ([0, 32, 3], "compile rounds the constants of a fused kernel"),
    ([0, 32, 3], "argmax and argmin can pass over NaN"),
    ([0, 32, 3], "gated_delta_update is missing"),
];

pub fn run() -> Result<Report> {
    let (version, mlx, mlx_c) =
        (env!("CARGO_PKG_VERSION"), backend::mlx_version()?, backend::mlx_c_version());
    let source = match backend::source() {
        Source::Pinned => "pinned",
        Source::Checkout => "checkout",
        _ => "prebuilt",
    };
    let gpu_backend = [(backend::has_metal(), "metal"), (backend::has_cuda(), "cuda")]
        .into_iter()
        .find_map(|(present, name)| present.then_some(name));
    let gpu_error = Device::gpu().err().map(|error| error.to_string());
    let (blas, limit) = (backend::blas(), memory::limit()?);
    let (kernels, threads) = (cpu::kernels().to_string(), cpu::threads());

    let mut text = format!("mlx-rs {version}, MLX {mlx} ({source}), mlx-c {mlx_c}\n");
    let faults = faults_of(&mlx);
    if !faults.is_empty() {
        writeln!(text, "MLX {mlx} has faults that 0.32.4 does not:")?;
        faults.iter().try_for_each(|fault| writeln!(text, "  {fault}"))?;
    }
    writeln!(text, "Build: {BUILD}")?;
    writeln!(text, "BLAS: {blas}")?;
    writeln!(text, "CPU kernels: {kernels}, on {threads} threads")?;
    writeln!(text, "GPU: {}", gpu_error.as_deref().or(gpu_backend).unwrap_or_default())?;
    writeln!(text, "MLX's memory limit: {}", HumanBytes(limit as u64))?;
    let devices: Vec<_> = Device::all()
        .into_iter()
        .map(|device| examine(device, &mut text))
        .collect::<Result<_>>()?;

    let healthy = devices.iter().all(|device| device["passed"] == true);
    let json = json!({
        "passed": healthy,
        "version": version,
        "mlx_version": mlx,
        "mlx_faults": faults,
        "mlx_c_version": mlx_c,
        "source": source,
        "build": BUILD,
        "debug_build": cfg!(debug_assertions),
        "blas": blas,
        "cpu_kernels": kernels,
        "cpu_threads": threads,
        "gpu_backend": gpu_backend,
        "gpu_error": gpu_error,
        "memory_limit_bytes": limit,
        "default_device": Device::current().to_string(),
        "devices": devices,
    });
    Ok(Report::new(json, text).healthy(healthy))
}

fn faults_of(version: &str) -> Vec<&'static str> {
    let version: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    let unmended = MLX_FAULTS.iter().filter(|(mended_in, _)| version[..] < mended_in[..]);
    unmended.map(|&(_, fault)| fault).collect()
}

fn examine(device: Device, text: &mut String) -> Result<Value> {
    let default = if device == Device::current() { " (default)" } else { "" };
    writeln!(text, "\n{device}{default}")?;
    let mut found = device.properties()?;
    if device == Device::cpu() {
        found.entry("total_memory".into()).or_insert(Property::Number(host_memory()));
    }
    let mut properties = Map::new();
    for (name, property) in found {
        let (shown, value) = match property {
            Property::Number(bytes) if name.contains("memory") || name.ends_with("size") => {
                (HumanBytes(bytes as u64).to_string(), json!(bytes))
            }
            Property::Number(number) => (number.to_string(), json!(number)),
            other => (other.to_string(), json!(other.to_string())),
        };
        writeln!(text, "  {name}: {shown}")?;
        properties.insert(name, value);
    }
    let error = device.scope(multiply).err().map(|error| error.to_string());
    writeln!(text, "  matrix product: {}", error.as_deref().unwrap_or("ok"))?;
    Ok(json!({
        "device": device.to_string(),
        "properties": properties,
        "passed": error.is_none(),
        "error": error,
    }))
}

fn host_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.total_memory() as usize
}

fn multiply() -> Result<()> {
    let matrix = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
    let square = matrix.matmul(&matrix)?.to_vec::<f32>()?;
    ensure!(square == [7.0, 10.0, 15.0, 22.0], "[[1, 2], [3, 4]] squared came out as {square:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::faults_of;

    #[test]
    fn each_version_has_the_faults_that_later_ones_mend() {
        let has = |version, word| faults_of(version).iter().any(|fault| fault.contains(word));
        assert!(has("0.32.2", "views") && has("0.32.2", "argmax"));
        assert!(has("0.32.3.dev20261001+abc", "views") && !has("0.32.3", "argmax"));
        for version in ["0.32.4", "0.32.10", "0.33.0"] {
            assert!(faults_of(version).is_empty(), "{version}");
        }
    }
}
