//! Who waits for a busy stream, and who does not.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::{fs, thread};

use mlx_rs::prelude::*;
use mlx_rs::transforms::export_function;
use mlx_rs::{Event, linalg, memory};

use super::gate::Gate;
use crate::reference::floats;
use crate::support::assert_error;

/// Far more nodes than one slice holds.
fn long_chain(start: &Array) -> Result<Array> {
    (0..20_000).try_fold(start.clone(), |sum, _| sum + 1.0)
}

/// While `busy` is stuck behind the gate on one thread, another does all that it likes on a stream
/// of its own.
fn others_carry_on(busy: fn(Array) -> Result<f32>, expected: f32) {
    Gate::test(|gate| {
        let (blocked, shared) = (gate.blocked()?, floats(&[2.0]));
        let same = blocked.clone();
        let waiter = thread::spawn(move || busy(blocked));
        gate.wait_until_reached();
        Stream::new(Device::cpu())?.scope(|| -> Result<()> {
            // Many rounds, so that the waiter has long since gone as far as it can.
            for _ in 0..20 {
                drop((same.clone(), (&same + &shared)?));
                assert_eq!(long_chain(&shared)?.item::<f32>()?, 20_002.0);
                let slope = grad(|x| x.square()?.sum(..), &shared)?;
                assert_eq!(linalg::inv(&slope.reshape([1, 1])?)?.item::<f32>()?, 0.25);
                Stream::current()?.synchronize()?;
            }
            Ok(())
        })?;
        assert!(!waiter.is_finished());
        gate.open();
        assert_eq!(waiter.join().unwrap()?, expected);
        Ok(())
    });
}

#[test]
fn nobody_waits_for_a_slow_task() {
    others_carry_on(|x| x.item(), -9.0);
}

#[test]
fn nobody_waits_for_a_long_graph() {
    others_carry_on(|x| long_chain(&x)?.item(), 19_991.0);
}

#[test]
fn nobody_waits_for_a_factorization() {
    others_carry_on(|x| linalg::inv(&(x + 1)?.reshape([1, 1])?)?.item(), -0.125);
}

#[test]
fn nobody_waits_for_a_read_inside_a_gradient() {
    let slope = |x: Array| {
        let read = |w: &Array| (w * &x)?.sum(..).and_then(|loss| loss.eval().and(Ok(loss)));
        grad(read, &floats(&[1.0]))?.item()
    };
    others_carry_on(slope, -9.0);
}

#[test]
fn nobody_waits_for_an_export_s_constants() {
    let export = |x: Array| {
        async_eval(&x)?;
        let file = tempfile::NamedTempFile::new()?;
        export_function(&file, |y: &Array| y + &x, &[floats(&[0.0])], ())?;
        x.item()
    };
    others_carry_on(export, -9.0);
}

#[test]
fn nobody_waits_while_another_thread_changes_the_cache() {
    let shrink = |x: Array| async_eval(&x).and(memory::set_cache_limit(0)).and(x.item());
    others_carry_on(shrink, -9.0);
}

/// Asserts how much a chain of 400 products, each a new buffer, allocates while its stream is stuck.
fn allocates_ahead(elements: i32, max_bytes: usize) {
    Gate::test(|gate| {
        let start = gate.blocked()?.broadcast_to(elements)?;
        let end = (0..200).try_fold(start.contiguous()?, |x, _| (&x * 0.5)? + (&x * 0.5)?)?;
        let event = Event::start(&end)?;
        for _ in 0..500 {
            assert!(!event.is_ready()?);
        }
        assert!(memory::active()? < max_bytes, "{}", memory::active()?);
        gate.open();
        event.wait()?;
        assert_eq!(end.get(-1)?.item::<f32>()?, -9.0);
        Ok(())
    });
}

#[test]
fn a_graph_of_large_arrays_allocates_little_ahead_of_its_stream() {
    allocates_ahead(1 << 20, 100 << 20);
}

#[test]
fn a_graph_of_small_arrays_is_not_queued_whole() {
    // All of it would take 6.5 MB.
    allocates_ahead(1 << 12, 3 << 20);
}

#[test]
fn a_failure_reaches_what_was_queued_behind_it_and_nothing_else() {
    Gate::test(|gate| {
        let (bad, good) = (gate.blocked()?, (floats(&[1.0]) + 1)?);
        let user = (&bad + &good)?;
        let together = Event::schedule((&user, &good))?;
        let (later, later_good) = ((&user + 1)?, (&good + 1)?);
        let elsewhere = Stream::new(Device::cpu())?.scope(|| &later + 1)?;
        let events = [&later, &later_good, &elsewhere].map(Event::schedule);
        let [after, unharmed, across] = events;
        // The failure has to pass through arrays that nobody holds any more.
        drop((bad, user));
        gate.fail("no space left");
        for _ in 0..2 {
            for event in [&together, after.as_ref().unwrap(), across.as_ref().unwrap()] {
                assert_error(event.wait(), &["no space left"]);
            }
            for array in [&later, &elsewhere, &(&elsewhere + 1)?] {
                assert_error(array.item::<f32>(), &["no space left"]);
            }
            assert_eq!((good.item::<f32>()?, later_good.item::<f32>()?), (2.0, 3.0));
        }
        unharmed?.wait()?;
        Ok(Stream::current()?.synchronize()?)
    });
}

struct Bell(mpsc::Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// The least that an executor can be: it polls again only when it is woken.
pub fn block_on(event: Event, when_pending: impl Fn()) -> Result<()> {
    let ((ring, rung), mut event) = (mpsc::channel(), pin!(event));
    let waker = Waker::from(Arc::new(Bell(ring)));
    loop {
        match event.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => when_pending(),
        }
        rung.recv().unwrap();
    }
}

#[test]
fn a_future_is_pending_and_then_woken() {
    Gate::test(|gate| {
        let long = long_chain(&gate.blocked()?)?;
        let inverse = linalg::inv(&(&long - 19_989)?.reshape([1, 1])?)?;
        // Were any of this to wait, the gate would never open.
        let event = Event::start(&inverse)?;
        assert!(!(0..50).any(|_| event.is_ready().unwrap()));
        block_on(event, || gate.open())?;
        assert_eq!(inverse.item::<f32>()?, 0.5);
        let singular = linalg::inv(&(inverse * 0)?)?;
        assert_error(
            Event::start(&singular).and_then(|event| block_on(event, || ())),
            &["singular"],
        );
        Ok(())
    });
}

#[test]
fn many_futures_share_one_thread() {
    Gate::test(|gate| {
        let (blocked, (ring, rung)) = (gate.blocked()?, mpsc::channel());
        let waker = Waker::from(Arc::new(Bell(ring)));
        let threads = || fs::read_dir("/proc/self/task").map_or(0, Iterator::count);
        async_eval(&blocked)?;
        gate.wait_until_reached();
        let (before, mut sums) = (threads(), Vec::new());
        for addend in 0..300 {
            let sum = (&blocked + addend)?;
            let mut event = Event::start(&sum)?;
            assert!(pin!(&mut event).poll(&mut Context::from_waker(&waker)).is_pending());
            sums.push((sum, event));
        }
        assert!(threads() <= before + 1 && rung.try_recv().is_err());
        gate.open();
        assert_eq!(rung.iter().take(300).count(), 300);
        for (expected, (sum, event)) in (-9..).zip(sums) {
            block_on(event, || ())?;
            assert_eq!(sum.item::<f32>()?, expected as f32);
        }
        Ok(())
    });
}
