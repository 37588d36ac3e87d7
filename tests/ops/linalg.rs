use mlx_rs::linalg::{CrossOptions, NormOptions, Order, Triangle::Upper};
use mlx_rs::prelude::*;

use crate::harness::{Cases, family};
use crate::support::assert_error;

#[test]
fn values_equal_numpys() {
    family("linalg", |c| {
        check_systems(c);
        check_factorizations(c);
        check_norms(c);
    });
}

fn check_systems(c: &mut Cases) {
    let [a, b, v, tall, spd, factor] = &c.inputs(["a", "b", "v", "tall", "spd", "factor"]);
    c.check("inv", || linalg::inv(a));
    c.check("inv f64", || linalg::inv(&a.astype(Dtype::Float64)?));
    c.check("tri_inv", || linalg::tri_inv(a, ()));
    c.check("tri_inv upper", || linalg::tri_inv(a, Upper));
    c.check("cholesky_inv", || linalg::cholesky_inv(factor, ()));
    c.check("cholesky_inv upper", || linalg::cholesky_inv(&factor.swapaxes(1, 2)?, Upper));
    c.check("pinv", || linalg::pinv(tall));
    c.check("solve", || linalg::solve(a, b));
    c.check("solve vector", || linalg::solve(a, v));
    c.check("solve batch of sides", || linalg::solve(&a.get(0)?, spd));
    c.check("solve_triangular", || linalg::solve_triangular(a, b, ()));
    c.check("solve_triangular upper", || linalg::solve_triangular(a, b, Upper));
    c.check("det", || linalg::det(a));
    c.check("slogdet", || linalg::slogdet(&a.take(&Array::from_slice(&[1, 0, 2, 3], 4)?, 1)?));
}

fn check_factorizations(c: &mut Cases) {
    let [a, tall, spd, z] = &c.inputs(["a", "tall", "spd", "z"]);
    c.check("cholesky", || linalg::cholesky(&spd.tril(0)?, ()));
    c.check("cholesky upper", || linalg::cholesky(&spd.triu(0)?, Upper));
    c.check("qr", || linalg::qr(tall));
    c.check("lu", || linalg::lu(tall));
    c.check("lu_factor", || linalg::lu_factor(tall));
    // The signs of singular vectors and eigenvectors, and the order of complex eigenvalues, are free.
    c.check("svd", || {
        let (u, s, vh) = linalg::svd(tall)?;
        Ok((s.clone(), (u.get((.., ..3))? * s)?.matmul(&vh)?))
    });
    c.check("svd empty", || linalg::svd(&ops::zeros([0, 3], Dtype::Float32)?));
    c.check("svdvals", || linalg::svdvals(z));
    c.check("eigh", || {
        let (values, vectors) = linalg::eigh(a, Upper)?;
        Ok((values, vectors.abs()?))
    });
    c.check("eigvalsh", || linalg::eigvalsh(a, ()));
    c.check("eig", || {
        let (values, vectors) = linalg::eig(a)?;
        let residual = (a.matmul(&vectors)? - &vectors * values.expand_dims(1)?)?;
        Ok((values.abs()?.sort(-1)?, residual.abs()?))
    });
    c.check("eigvals", || linalg::eigvals(z)?.abs()?.sort(-1));
}

fn check_norms(c: &mut Cases) {
    let [a, v, tall, z] = &c.inputs(["a", "v", "tall", "z"]);
    let other = &(tall.flip(0).unwrap() + 1).unwrap();
    c.check("cross", || linalg::cross(tall, other, ()));
    c.check("cross axis", || linalg::cross(&tall.t()?, &other.t()?, CrossOptions::new().axis(0)));
    let along = |axes| NormOptions::new().axes(axes);
    c.check("norm", || linalg::norm(a, ()));
    c.check("norm complex", || linalg::norm(z, along(&[0]).ord(1)));
    c.check("norm keepdims", || linalg::norm(a, along(&[1]).ord(3).keepdims(true)));
    c.check("norm frobenius", || linalg::norm(a, along(&[0, -1]).ord(Order::Frobenius)));
    c.check("norm nuclear", || linalg::norm(a, along(&[2, 1]).ord(Order::Nuclear)));
    c.check("norm integers", || linalg::norm(&Array::from_slice(&[100_000, -100_000], 2)?, ()));
    for p in [1.0, -1.0, 2.0, -2.0, f64::INFINITY, f64::NEG_INFINITY] {
        c.check(&format!("matrix norm {p}"), || linalg::norm(tall, Order::P(p)));
        c.check(&format!("vector norm {p}"), || linalg::norm(v, Order::P(p)));
    }
}

#[test]
fn a_singular_matrix_fails_every_time_and_harms_nothing_else() -> Result<()> {
    let zeros = ops::zeros([2, 2], Dtype::Float32)?;
    for result in
        [linalg::inv(&zeros)?, linalg::tri_inv(&zeros, ())?, linalg::solve(&zeros, &zeros)?]
    {
        let (built_on_it, bystander) = ((&result + 1)?, (&zeros + 3)?);
        let started = async_eval((&bystander, &result));
        assert_error(started.and_then(|_| result.to_vec::<f32>()), &["singular"]);
        assert_error(result.eval(), &["singular"]);
        assert_error(result.to_vec::<f32>(), &["singular"]);
        assert_error(built_on_it.to_vec::<f32>(), &["singular"]);
        assert_eq!(bystander.to_vec::<f32>()?, [3.0; 4]);
    }
    Ok(())
}

#[test]
fn a_mapped_triangular_inverse_ignores_the_other_triangle() -> Result<()> {
    let batch = Array::from_slice(&[2.0f32, 7.0, 4.0, 1.0], [1, 2, 2])?;
    let inverses = vmap(|a| linalg::tri_inv(a, ()), &batch, ())?;
    assert_eq!(inverses.to_vec::<f32>()?, [0.5, 0.0, -2.0, 1.0]);
    Ok(())
}

#[test]
fn cholesky_needs_a_positive_definite_matrix() -> Result<()> {
    let identity = [1.0f32, 0.0, 0.0, 1.0];
    for unfit in [[1.0f32, 2.0, 2.0, 1.0], [1.0; 4], [-1.0, 0.0, 0.0, 1.0], [f32::NAN; 4]] {
        let batch = Array::from_slice(&[identity, unfit].concat(), [2, 2, 2])?;
        let double = Device::cpu().scope(|| batch.astype(Dtype::Float64))?;
        for factor in [linalg::cholesky(&batch, ())?, linalg::cholesky(&double, Upper)?] {
            assert_error(factor.eval(), &["not positive definite"]);
            assert_error(factor.to_bytes(), &["not positive definite"]);
        }
    }
    // Large enough for LAPACK to work in blocks.
    let mut large = ops::identity(300, Dtype::Float32)?;
    large.set((299, 299), -1.0)?;
    assert_error(linalg::cholesky(&large, ())?.eval(), &["not positive definite"]);
    Ok(())
}

#[test]
fn values_that_would_hang_lapack_are_refused() -> Result<()> {
    for value in [f32::INFINITY, f32::NAN] {
        let a = Array::from_slice(&[1.0, value, 2.0, 3.0, value, 4.0, 5.0, 6.0, 7.0], [3, 3])?;
        let results = [
            linalg::svd(&a)?.0,
            linalg::svdvals(&a)?,
            linalg::pinv(&a)?,
            linalg::eig(&a)?.1,
            linalg::eigvals(&a)?,
            linalg::norm(&a, Order::P(2.0))?,
            linalg::norm(&a, Order::Nuclear)?,
            random::multivariate_normal(&ops::zeros([3], Dtype::Float32)?, &a, (), ())?,
        ];
        for result in results {
            assert_error(result.eval(), &["NaN or infinity"]);
        }
    }
    Ok(())
}

#[test]
fn empty_matrices_give_empty_results() -> Result<()> {
    let zeros = |shape: &[i32]| ops::zeros(shape, Dtype::Float32);
    for shape in [&[0, 0][..], &[0, 3, 3], &[2, 0, 0]] {
        let a = zeros(shape)?;
        let results = [
            linalg::inv(&a)?,
            linalg::tri_inv(&a, ())?,
            linalg::cholesky(&a, ())?,
            linalg::cholesky_inv(&a, ())?,
            linalg::lu(&a)?.2,
            linalg::lu_factor(&a)?.0,
            linalg::solve(&a, &a)?,
        ];
        for result in results {
            assert_eq!((result.shape(), result.to_vec::<f32>()?), (shape, vec![]));
        }
    }
    let (rows, lower, upper) = linalg::lu(&zeros(&[3, 0])?)?;
    assert_eq!(rows.to_vec::<u32>()?, [0, 1, 2]);
    assert_eq!([lower.shape(), upper.shape()], [[3, 0], [0, 0]]);
    assert_eq!(linalg::lu_factor(&zeros(&[3, 0])?)?.1.to_vec::<u32>()?, [0; 0]);
    Ok(())
}

#[test]
fn a_half_precision_norm_sums_in_f32() -> Result<()> {
    let norm = linalg::norm(&ops::ones([4096], Dtype::Bfloat16)?, ())?;
    assert_eq!(norm.item::<bf16>()?, bf16::from_f32(64.0));
    Ok(())
}

/// MLX overstates the size of these factors' memory, and would compute that many elements.
#[test]
fn an_operation_on_lu_factors_stays_within_them() {
    crate::support::isolated(|| {
        Device::cpu().set_default();
        let factors = linalg::lu_factor(&(ops::eye(256, ())? * 3)?)?.0;
        factors.eval()?;
        Stream::current()?.synchronize()?;
        let (before, doubled) = (mlx_rs::memory::active()?, (&factors * 2)?);
        assert_eq!(doubled.to_vec::<f32>()?.iter().sum::<f32>(), 256.0 * 6.0);
        assert!(mlx_rs::memory::active()? < before + 3 * factors.nbytes());
        Ok(())
    });
}
