//! Derivatives of complex functions, against finite differences of the same functions in `f64`.

use mlx_rs::Complex32;
use mlx_rs::num_complex::Complex64;
use mlx_rs::ops::AddmmOptions;
use mlx_rs::prelude::*;
use mlx_rs::transforms::{jvp, vjp};

use crate::support::has_mlx;

type Case = (&'static str, fn(&Array) -> Result<Array>, fn(Complex64) -> Complex64);

const CASES: &[Case] = &[
    ("sin", Array::sin, Complex64::sin),
    ("cos", Array::cos, Complex64::cos),
    ("tan", Array::tan, Complex64::tan),
    ("sinh", Array::sinh, Complex64::sinh),
    ("cosh", Array::cosh, Complex64::cosh),
    ("tanh", Array::tanh, Complex64::tanh),
    ("arcsin", Array::arcsin, Complex64::asin),
    ("arccos", Array::arccos, Complex64::acos),
    ("arctan", Array::arctan, Complex64::atan),
    ("arcsinh", Array::arcsinh, Complex64::asinh),
    ("arccosh", Array::arccosh, Complex64::acosh),
    ("arctanh", Array::arctanh, Complex64::atanh),
    ("sqrt", Array::sqrt, Complex64::sqrt),
    ("rsqrt", Array::rsqrt, |z| z.sqrt().inv()),
    ("exp", Array::exp, Complex64::exp),
    ("log", Array::log, Complex64::ln),
    ("log10", Array::log10, Complex64::log10),
    ("sign", Array::sign, |z| z / z.norm()),
    ("divide", |z| z.exp()? / z, |z| z.exp() / z),
    ("logaddexp", |z| z.logaddexp(1), |z| (z.exp() + 1f64.exp()).ln()),
    ("power", |z| z.power(z), |z| z.powc(z)),
    ("cumprod", |z| ops::stack([z, z], 0)?.cumprod(0, ())?.get(1), |z| z * z),
    ("prod", |z| ops::stack([z, z], 0)?.prod(0), |z| z * z),
    ("a slice times z", |z| z.expand_dims(0)?.at(..1).multiply(z)?.get(0), |z| z * z),
    (
        "addmm",
        |z| {
            let z = z.reshape([-1, 1, 1])?;
            ops::addmm(&z, &z, &z, AddmmOptions::new().alpha(2.0).beta(3.0))?.reshape(-1)
        },
        |z| 2.0 * z * z + 3.0 * z,
    ),
];

/// PyTorch's convention: a vjp is the adjoint of the jvp, with a complex number as two reals.
#[test]
fn both_modes_match_finite_differences() -> Result<()> {
    if !has_mlx("0.32.4") {
        return Ok(());
    }
    let points = [(0.3, 0.4), (-0.6, 0.8), (-1.5, -0.7), (1.2, -0.2)];
    let x = Array::from_slice(&points.map(|(re, im)| Complex32::new(re, im)), 4)?;
    let (seed, seeds) =
        (Complex64::new(0.5, -2.0), Array::from_slice(&[Complex32::new(0.5, -2.0); 4], 4)?);
    for &(name, function, exact) in CASES {
        let forward = jvp(function, &x, &seeds)?.1.to_vec::<Complex32>()?;
        let reverse = vjp(function, &x, &seeds)?.1.to_vec::<Complex32>()?;
        for (at, (re, im)) in points.into_iter().enumerate() {
            let z = Complex64::new(re.into(), im.into());
            let slope =
                |along: Complex64| (exact(z + along * 1e-6) - exact(z - along * 1e-6)) / 2e-6;
            let part = |along| (seed.conj() * slope(along)).re;
            let adjoint = Complex64::new(part(Complex64::ONE), part(Complex64::I));
            for (mode, found, expected) in
                [("jvp", forward[at], slope(seed)), ("vjp", reverse[at], adjoint)]
            {
                let error = (Complex64::new(found.re.into(), found.im.into()) - expected).norm();
                assert!(
                    error < 1e-4 * expected.norm(),
                    "the {mode} of {name} at {z} is {found}, not {expected}"
                );
            }
        }
    }
    Ok(())
}
