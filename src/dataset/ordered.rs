//! Work on several threads whose results come out in order, with few of them waiting at a time.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::{Result, base::threads};

struct Queue<T, F> {
    next: usize,
    waiting: BTreeMap<usize, Result<T>>,
    sink: F,
    outcome: Result<()>,
}

/// Passes `work`'s result for each job to `sink`, and stops at the first error in job order.
/// Each thread has a scratch value of its own.
pub(crate) fn in_order<J, S: Default, T: Send>(
    threads: usize,
    jobs: impl Iterator<Item = Result<J>> + Send,
    work: impl Fn(&mut S, J) -> Result<T> + Sync,
    sink: impl FnMut(T) -> Result<()> + Send,
) -> Result<()> {
    let queue = Mutex::new(Queue { next: 0, waiting: BTreeMap::new(), sink, outcome: Ok(()) });
    let (moved, stopped) = (Condvar::new(), AtomicBool::new(false));
    let running = || !stopped.load(Ordering::Relaxed);
    let lock = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let deliver = |number: usize, result: Result<T>| {
        let full = |queue: &mut Queue<T, _>| running() && number > queue.next + 2 * threads;
        let mut guard = moved.wait_while(lock(), full).unwrap_or_else(PoisonError::into_inner);
        let queue = &mut *guard;
        queue.waiting.insert(number, result);
        while let Some(result) = queue.waiting.remove(&queue.next).filter(|_| running()) {
            queue.next += 1;
            queue.outcome = result.and_then(&mut queue.sink);
            stopped.fetch_or(queue.outcome.is_err(), Ordering::Relaxed);
        }
        moved.notify_all();
    };
    let mut jobs = jobs.enumerate();
    threads::share_apart(threads, std::iter::from_fn(|| running().then(|| jobs.next())?), |jobs| {
        let mut scratch = S::default();
        let all = || jobs.for_each(|(number, job)| deliver(number, job.and_then(|job| work(&mut scratch, job))));
        // Or the other threads would wait for this one's result for ever.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(all)) {
            stopped.store(true, Ordering::Relaxed);
            drop(lock());
            moved.notify_all();
            resume_unwind(panic);
        }
    });
    queue.into_inner().unwrap_or_else(PoisonError::into_inner).outcome
}
