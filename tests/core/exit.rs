use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Barrier, mpsc};
use std::time::Duration;
use std::{process, thread};

use mlx_rs::prelude::*;

use crate::reference::floats;
use crate::support::{assert_error, is_child, isolated, run_with_deadline, this_test};

#[test]
fn exiting_with_work_in_flight_is_clean() -> Result<()> {
    thread_local!(static KEPT: RefCell<Option<Array>> = const { RefCell::new(None) });
    if is_child() {
        let ones = ops::ones([300, 300], Dtype::Float32)?;
        let pending = (0..10).try_fold(ones.clone(), |product, _| product.matmul(&ones))?;
        async_eval(&pending)?;
        KEPT.set(Some(pending));
        thread::spawn(move || while ones.exp().and_then(|busy| busy.eval()).is_ok() {});
        println!("reached the exit");
        process::exit(0);
    }
    // Starting a GPU takes most of a second.
    let runs = if Device::current() == Device::cpu() { 50 } else { 10 };
    for _ in 0..runs {
        let (status, output) = run_with_deadline(&mut this_test(), Duration::from_secs(120));
        assert!(status.success() && output.contains("reached the exit"), "{status}\n{output}");
    }
    Ok(())
}

#[test]
fn computing_while_a_thread_ends_is_an_error() {
    struct Late(Array, mpsc::Sender<Result<()>>);
    impl Drop for Late {
        fn drop(&mut self) {
            let _ = self.1.send(self.0.exp().and_then(|result| result.eval()));
        }
    }
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    let (report, outcome) = mpsc::channel();
    let body = || {
        // Created before MLX's thread-locals, so destroyed after them.
        LATE.set(Some(Late(floats(&[1.0]), report)));
        floats(&[1.0]).exp()?.eval()
    };
    thread::spawn(body).join().unwrap().unwrap();
    assert_error(outcome.recv().unwrap(), &["destructor"]);
}

#[test]
fn a_thread_that_compiled_ends_cleanly() {
    struct Late(Array);
    impl Drop for Late {
        fn drop(&mut self) {
            // Whether this comes before MLX's own thread-locals go depends on the system.
            match compile(|x: &Array| -x).call(&self.0).and_then(|y| y.item::<f32>()) {
                Ok(value) => assert_eq!(value, -1.0),
                failure => assert_error(failure, &["destructor"]),
            }
        }
    }
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    isolated(|| {
        let negate = compile(|x: &Array| -x);
        let body = || negate.call(&floats(&[-1.0])).map(|one| LATE.set(Some(Late(one))));
        Ok((0..50).try_for_each(|_| thread::scope(|s| s.spawn(body).join().unwrap()))?)
    });
}

#[test]
fn no_thread_gets_back_into_mlx_after_exit_has_begun() -> Result<()> {
    static STEP: Barrier = Barrier::new(2);
    static IS_BACK: AtomicBool = AtomicBool::new(false);
    extern "C" fn after_mlx_has_stopped() {
        STEP.wait();
        // This gives a fault time to show. A right program passes however long it is.
        thread::sleep(Duration::from_millis(200));
        println!("is back: {}", IS_BACK.load(Ordering::SeqCst));
    }
    if is_child() {
        // SAFETY: the handler lives for ever. Handlers run in reverse, so this one follows MLX's.
        unsafe { libc::atexit(after_mlx_has_stopped) };
        let stuck = |x: &Array| {
            STEP.wait();
            STEP.wait();
            x.sum(..).inspect(|_| IS_BACK.store(true, Ordering::SeqCst))
        };
        thread::spawn(move || grad(stuck, &floats(&[1.0])));
        STEP.wait();
        process::exit(0);
    }
    let (status, output) = run_with_deadline(&mut this_test(), Duration::from_secs(120));
    assert!(status.success() && output.contains("is back: false"), "{status}\n{output}");
    Ok(())
}

#[test]
fn a_forked_child_reads_what_it_inherited_and_is_refused_the_rest() {
    isolated(|| {
        Device::cpu().set_default();
        let (known, lazy) = ((floats(&[1.0]) + 1)?, (floats(&[1.0]) + 2)?);
        assert_eq!(known.item::<f32>()?, 2.0);
        Stream::current()?.synchronize()?;
        let is_refusal = |error: mlx_rs::Error| error.to_string().contains("fork");
        let has_gpu = Device::gpu().is_ok();
        // SAFETY: the other threads are idle, and the child ends without running any handler.
        let status = unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                let reads_as_it_should = match known.item::<f32>() {
                    Ok(value) => !has_gpu && value == 2.0,
                    Err(error) => has_gpu && is_refusal(error),
                };
                libc::_exit(i32::from(!(reads_as_it_should && lazy.eval().is_err_and(is_refusal))));
            }
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!((status, lazy.item::<f32>()?), (0, 3.0));
        Ok(())
    });
}
