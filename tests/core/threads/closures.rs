//! What a transform's closure, a custom rule and a captured value's `Drop` may do.

use std::io::{self, Write};
use std::sync::{Arc, Barrier, LazyLock, Mutex, mpsc};
use std::{fmt, slice, thread};

use mlx_rs::nn::{BatchNorm, Mode};
use mlx_rs::prelude::*;
use mlx_rs::transforms::{CustomFunction, checkpoint, export_function, jvp};
use mlx_rs::tree::{self, Visitor, VisitorMut};
use rayon::prelude::*;

use crate::reference::floats;
use crate::support::{assert_error, isolated};

fn on_another_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    thread::scope(|s| s.spawn(work).join().unwrap())
}

/// It never returns if this thread holds the lock.
fn wait_for_another_thread() {
    assert_eq!(on_another_thread(|| (floats(&[1.0]) + 1)?.item::<f32>()).unwrap(), 2.0);
}

#[test]
fn one_thread_prints_inside_a_gradient_while_another_prints_its_loss() {
    isolated(|| {
        let (inside, printing) = (Barrier::new(2), Barrier::new(2));
        let loss = |x: &Array| {
            inside.wait();
            printing.wait();
            writeln!(io::stdout(), "a step")?;
            x.square()?.sum(..)
        };
        thread::scope(|s| {
            let trainer = s.spawn(|| grad(loss, &floats(&[3.0])));
            inside.wait();
            let mut stdout = io::stdout().lock();
            printing.wait();
            writeln!(stdout, "{}", (floats(&[1.0]) + 1)?)?;
            drop(stdout);
            assert_eq!(trainer.join().unwrap()?.item::<f32>()?, 6.0);
            Ok(())
        })
    });
}

#[test]
fn a_closure_may_wait_for_a_static_that_another_thread_is_making() {
    static STEP: Barrier = Barrier::new(2);
    static SCALE: LazyLock<Mutex<Array>> = LazyLock::new(|| {
        STEP.wait();
        Mutex::new((floats(&[1.0]) + 1).unwrap())
    });
    isolated(|| {
        let maker = thread::spawn(|| SCALE.lock().unwrap().eval());
        let scaled = |x: &Array| {
            STEP.wait();
            (x * &*SCALE.lock().unwrap())?.sum(..)
        };
        assert_eq!(grad(scaled, &floats(&[5.0]))?.item::<f32>()?, 2.0);
        Ok(maker.join().unwrap()?)
    });
}

#[derive(Debug)]
struct Sociable(Array);

impl Clone for Sociable {
    fn clone(&self) -> Self {
        wait_for_another_thread();
        Self(self.0.clone())
    }
}

impl Drop for Sociable {
    fn drop(&mut self) {
        wait_for_another_thread();
    }
}

impl Tree for Sociable {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        wait_for_another_thread();
        self.0.visit(visitor);
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) {
        wait_for_another_thread();
        self.0.visit_mut(visitor);
    }
}

impl fmt::Write for Sociable {
    fn write_str(&mut self, _: &str) -> fmt::Result {
        wait_for_another_thread();
        Ok(())
    }
}

#[test]
fn no_closure_rule_tree_or_writer_runs_under_the_lock() {
    isolated(|| {
        let square =
            |x: &Sociable| x.0.square().map(Sociable).inspect(|_| wait_for_another_thread());
        let custom = CustomFunction::new(square)
            .vjp(move |x, _, _| square(x))
            .jvp(move |x, _| square(x))
            .vmap(move |x, _| square(x));
        let mut x = Sociable(floats(&[3.0]));
        let slope = |f: &dyn Fn(&Sociable) -> Result<Sociable>| grad(|x| f(x)?.0.sum(..), &x);
        let compiled = compile(square);
        for (result, expected) in [
            (slope(&square)?, 6.0),
            (slope(&|x| checkpoint(square, x))?, 6.0),
            (slope(&|x| custom.call(x))?, 9.0),
            (jvp(|x| custom.call(x), &x, &x)?.1, 9.0),
            (vmap(|x| custom.call(x), &x, ())?, 9.0),
            (compiled.call(&x)?, 9.0),
            (compiled.call(&x)?, 9.0),
        ] {
            eval(&result)?;
            assert_eq!(result.0.item::<f32>()?, expected);
        }
        let file = tempfile::NamedTempFile::new()?;
        export_function(&file, square, slice::from_ref(&x), ())?;
        compile_mut(|x: &mut Sociable, (): &()| square(x).map(|y| *x = y)).call(&mut x, &())?;
        Ok(fmt::Write::write_fmt(&mut x, format_args!("{}", floats(&[1.0])))?)
    });
}

/// `x + x² + x³ + x⁴`, of which rayon's threads build, and maybe read, the terms.
fn series(x: &Array, reads: bool) -> Result<Array> {
    let term = |power: i32| {
        let term = compile(|x: &Array| x.power(power)? + x.stop_gradient()? * 0).call(x)?;
        if reads { term.eval().and(Ok(term)) } else { Ok(term) }
    };
    ops::stack((1..5).into_par_iter().map(term).collect::<Result<Vec<_>>>()?, 0)?.sum(..)
}

#[test]
fn tracers_keep_their_derivatives_on_rayon_s_threads() {
    isolated(|| {
        let x = Array::scalar(2.0f32)?;
        for reads in [false, true] {
            let slope = |x: &Array| grad(|x| series(x, reads), x);
            assert_eq!(slope(&x)?.item::<f32>()?, 49.0);
            assert_eq!(jvp(|x| series(x, reads), &x, &x)?.1.item::<f32>()?, 98.0);
            let far_slope = |x: &Array| on_another_thread(|| slope(x).inspect(|y| drop(y.eval())));
            assert_eq!(grad(far_slope, &x)?.item::<f32>()?, 62.0);
        }
        let both = floats(&[1.0, 2.0]);
        assert_eq!(vmap(|x| series(x, false), &both, ())?.to_vec::<f32>()?, [4.0, 30.0]);
        assert_error(vmap(|x| series(x, true), &both, ()), &["placeholder"]);
        let captures = |x: &Array| on_another_thread(|| compile(|(): &()| x * 2).call(&()));
        assert_error(grad(captures, &x), &["another thread is differentiating"]);
        Ok(())
    });
}

#[test]
fn guarded_gradients_are_guarded_on_another_thread() -> Result<()> {
    let (zeros, mask) = (floats(&[0.0; 3]), Array::from_slice(&[true, false, false], 3)?);
    let placed = |x: &Array| on_another_thread(|| zeros.masked_scatter(&mask, x)?.sum(..));
    assert_eq!(grad(placed, &floats(&[5.0]))?.to_vec::<f32>()?, [1.0]);
    let peaks = |x: &Array| on_another_thread(|| x.cummax(0, ())?.get(0));
    assert_eq!(grad(peaks, &floats(&[1.0, f32::NAN]))?.to_vec::<f32>()?, [1.0, 0.0]);
    Ok(())
}

#[test]
fn a_read_inside_a_gradient_keeps_its_graph_no_longer_than_the_gradient() {
    isolated(|| {
        let wide = || ops::ones(1 << 20, Dtype::Float32);
        let loss = |x: &Array| (x * wide())?.exp()?.sum(..).inspect(|loss| drop(loss.eval()));
        // Another gradient is open all the while, as when two threads train.
        let outer = |w: &Array| {
            let (loss, slope) = value_and_grad(loss, &floats(&[0.0]))?;
            assert_eq!(slope.item::<f32>()?, 1_048_576.0);
            Stream::current()?.synchronize()?;
            assert!(mlx_rs::memory::active()? < 1 << 20);
            (w * loss)?.sum(..)
        };
        assert_eq!(grad(outer, &floats(&[1.0]))?.item::<f32>()?, 1_048_576.0);
        Ok(())
    });
}

#[test]
fn a_captured_value_may_read_the_result_as_it_is_dropped() {
    struct Reader(Arc<Mutex<Option<Array>>>, mpsc::Sender<Result<f32>>);
    impl Drop for Reader {
        fn drop(&mut self) {
            let result = self.0.lock().unwrap().take().unwrap();
            self.1.send(result.item()).unwrap();
        }
    }
    isolated(|| {
        let (slot, (send, read)) = (Arc::new(Mutex::new(None)), mpsc::channel());
        let reader = Reader(slot.clone(), send);
        let square = move |x: &Array| {
            let _captured = &reader;
            x.square()
        };
        let result = (checkpoint(square, &floats(&[3.0]))? + 1)?;
        *slot.lock().unwrap() = Some(result.clone());
        assert_eq!((result.item::<f32>()?, read.recv()??), (10.0, 10.0));
        Ok(())
    });
}

#[test]
fn a_long_chain_of_captures_is_freed_on_a_small_stack() {
    isolated(|| {
        let token = Arc::new(());
        let link = |earlier: Array, _| {
            let captured = (earlier, token.clone());
            let negate = move |x: &Array| {
                let _captured = &captured;
                -x
            };
            checkpoint(negate, &floats(&[1.0]))
        };
        let last = (0..20_000).try_fold(floats(&[0.0]), link)?;
        assert_eq!(Arc::strong_count(&token), 20_001);
        thread::Builder::new().stack_size(256 << 10).spawn(|| drop(last))?.join().unwrap();
        assert_eq!(Arc::strong_count(&token), 1);
        Ok(())
    });
}

#[test]
fn a_kept_placeholder_is_an_error_wherever_it_goes() -> Result<()> {
    let (x, kept) = (floats(&[1.0]), Mutex::new(Vec::new()));
    let keep = |x: &Array| (x + 1).inspect(|y| kept.lock().unwrap().push(y.clone()));
    vmap(keep, &x, ())?;
    compile(keep).call(&x)?;
    let file = tempfile::NamedTempFile::new()?;
    for placeholder in kept.into_inner().unwrap() {
        let captures = |x: &Array| x + &placeholder;
        assert_error(export_function(&file, captures, slice::from_ref(&x), ()), &["placeholder"]);
        assert_error(compile(captures).call(&x), &["placeholder"]);
        let message = vmap(captures, &x, ())?.eval().unwrap_err().to_string();
        assert!(message.contains("placeholder") && !message.contains("github"), "{message}");
    }
    Ok(())
}

#[test]
fn a_captured_batch_norm_that_trains_is_an_error_and_is_unharmed() -> Result<()> {
    let (mut layer, x) = (BatchNorm::new(1, ())?, floats(&[1.0, 3.0]).reshape([2, 1])?);
    let (twice, batches) = (|x: &Array| layer.forward(&layer.forward(x)?), x.expand_dims(0)?);
    let file = tempfile::NamedTempFile::new()?;
    for outcome in [
        vmap(twice, &batches, ()).map(drop),
        compile(twice).call(&x).map(drop),
        export_function(&file, twice, slice::from_ref(&x), ()),
    ] {
        assert_error(outcome, &["BatchNorm", "captured", "Mode::Eval"]);
    }
    assert_error(vmap(|x| twice(x)?.reshape(7), &batches, ()), &["reshape"]);
    // A copy that ends with the transform may train.
    vmap(|x| layer.clone().forward(x), &batches, ())?.eval()?;
    let state = tree::flatten(&layer).into_iter().map(|(_, array)| array.item::<f32>());
    assert_eq!(state.collect::<Result<Vec<_>>>()?, [1.0, 0.0, 0.0, 1.0]);
    nn::set_mode(&mut layer, Mode::Eval);
    export_function(&file, |x: &Array| layer.forward(x), &[x], ())
}
