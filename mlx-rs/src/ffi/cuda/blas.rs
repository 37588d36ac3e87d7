//! Matrix products of many rows, through cuBLASLt.

use std::collections::BTreeMap;
use std::{env, ptr};

use parking_lot::Mutex;

use super::library::{Gpu, Handle, Heuristic, Owned, call, library};
use crate::dtype::Dtype;
use crate::error::{Error, ErrorKind, Result};

pub(crate) const WORKSPACE_BYTES: usize = 16 << 20;

/// A server meets every number of tokens, so the plans are dropped when there are this many.
const MAX_PLANS: usize = 4096;

const BIAS_POINTER: i32 = 8;

/// `out = x × weightᵀ + bias`, where `x` is `[tokens, columns]` and `weight` is `[rows, columns]`.
#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    pub dtype: Dtype,
    pub tokens: i32,
    pub rows: i32,
    pub columns: i32,
    pub out_stride: i32,
}

struct Plan {
    operation: Owned,
    /// Of the weight, `x` and `out`.
    layouts: [Owned; 3],
    algorithm: Heuristic,
}

struct State {
    /// For each GPU.
    handles: BTreeMap<i32, Handle>,
    plans: BTreeMap<[i32; 8], Plan>,
}

static STATE: Mutex<State> = Mutex::new(State { handles: BTreeMap::new(), plans: BTreeMap::new() });

impl Gemm {
    /// # Safety
    /// `addresses` are those of `x`, the weight, the bias or 0, `out` and the workspace, on the
    /// current GPU. All but `out` are aligned to 16 bytes, and the workspace to 256.
    pub(super) unsafe fn launch(&self, addresses: &[u64], gpu: Gpu, stream: Handle) -> Result<()> {
        let &[x, weight, bias, out, workspace] = addresses else { unreachable!() };
        let State { handles, plans } = &mut *STATE.lock();
        let handle = handles.entry(gpu.index).or_insert(Handle::NULL);
        if *handle == Handle::NULL {
            // SAFETY: it writes one handle.
            unsafe { call!(cublasLtCreate(handle)) }?;
        }
        let Self { dtype, tokens, rows, columns, out_stride } = *self;
        let alignment = 1 << out.trailing_zeros().min(4);
        let has_bias = bias != 0;
        let key = [
            gpu.index,
            dtype as i32,
            tokens,
            rows,
            columns,
            out_stride,
            alignment,
            has_bias.into(),
        ];
        if !plans.contains_key(&key) {
            if plans.len() == MAX_PLANS {
                plans.clear();
            }
            plans.insert(key, self.plan(*handle, alignment, bias)?);
        }
        let Plan { operation, layouts: [a, b, c], algorithm } = &plans[&key];
        // SAFETY: the plan is for these sizes, and the caller answers for the addresses.
        unsafe {
            let value = ptr::from_ref(&bias).cast();
            call!(cublasLtMatmulDescSetAttribute(operation.0, BIAS_POINTER, value, 8))?;
            call!(cublasLtMatmul(
                *handle,
                operation.0,
                &1.0,
                weight,
                a.0,
                x,
                b.0,
                &0.0,
                out,
                c.0,
                out,
                c.0,
                algorithm,
                workspace,
                WORKSPACE_BYTES,
                stream,
            ))
        }
    }

    /// cuBLAS stores matrices by columns, so it is asked for the transpose of `out`.
    fn plan(&self, handle: Handle, out_alignment: i32, bias: u64) -> Result<Plan> {
        const F32: i32 = 0;
        const COMPUTE_F32: i32 = 68;
        const COMPUTE_TF32: i32 = 77;
        const TRANSPOSE_A: (i32, i32) = (3, 1);
        const BIAS_EPILOGUE: (i32, i32) = (7, 4);
        const MAX_WORKSPACE: i32 = 1;
        const REDUCE_IN_F32: (i32, i32) = (3, 2);
        const ALIGNMENTS: [i32; 4] = [5, 6, 7, 8];

        let Self { dtype, tokens, rows, columns, out_stride } = *self;
        let allows_tf32 = env::var_os("MLX_ENABLE_TF32").is_none_or(|setting| setting != "0");
        let (element, compute) = match dtype {
            Dtype::Float16 => (2, COMPUTE_F32),
            Dtype::Bfloat16 => (14, COMPUTE_F32),
            _ => (F32, if allows_tf32 { COMPUTE_TF32 } else { COMPUTE_F32 }),
        };
        let found = library()?;
        // SAFETY: each object is destroyed by its own function, and each value has the size given.
        unsafe {
            let operation = Owned::new(found.cublasLtMatmulDescDestroy, |new| {
                call!(cublasLtMatmulDescCreate(new, compute, F32))
            })?;
            for (name, value) in
                [TRANSPOSE_A].into_iter().chain((bias != 0).then_some(BIAS_EPILOGUE))
            {
                let value = ptr::from_ref(&value).cast();
                call!(cublasLtMatmulDescSetAttribute(operation.0, name, value, 4))?;
            }
            let value = ptr::from_ref(&bias).cast();
            call!(cublasLtMatmulDescSetAttribute(operation.0, BIAS_POINTER, value, 8))?;

            let layout = |length: i32, count: i32, stride: i32| {
                Owned::new(found.cublasLtMatrixLayoutDestroy, |new| {
                    let (length, count) = (length as u64, count as u64);
                    call!(cublasLtMatrixLayoutCreate(new, element, length, count, stride.into()))
                })
            };
            let (a, b) = (layout(columns, rows, columns)?, layout(columns, tokens, columns)?);
            let c = layout(rows, tokens, out_stride)?;

            let wishes = Owned::new(found.cublasLtMatmulPreferenceDestroy, |new| {
                call!(cublasLtMatmulPreferenceCreate(new))
            })?;
            let value = ptr::from_ref(&WORKSPACE_BYTES).cast();
            call!(cublasLtMatmulPreferenceSetAttribute(wishes.0, MAX_WORKSPACE, value, 8))?;
            let alignments = ALIGNMENTS.into_iter().zip([16, 16, out_alignment, out_alignment]);
            for (name, value) in alignments.chain([REDUCE_IN_F32]) {
                let value = ptr::from_ref(&value).cast();
                call!(cublasLtMatmulPreferenceSetAttribute(wishes.0, name, value, 4))?;
            }

            let (mut algorithm, mut count) = (Heuristic::default(), 0);
            call!(cublasLtMatmulAlgoGetHeuristic(
                handle,
                operation.0,
                a.0,
                b.0,
                c.0,
                c.0,
                wishes.0,
                1,
                &mut algorithm,
                &mut count,
            ))?;
            if count == 0 {
                let message = format!("cuBLAS has no product of {tokens} × {columns} × {rows}");
                return Err(Error::new(ErrorKind::Backend, message));
            }
            Ok(Plan { operation, layouts: [a, b, c], algorithm })
        }
    }
}
