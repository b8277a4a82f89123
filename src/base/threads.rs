//! The crate's worker threads.

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

struct Pool {
    process: u32,
    /// `None` if the system refuses threads; the caller then works alone.
    workers: Option<rayon::ThreadPool>,
}

/// This process's pool. A forked child inherits the parent's pool but none of its threads, so it
/// starts its own. No lock guards this, since a fork could copy one while it is held.
fn pool() -> Option<&'static rayon::ThreadPool> {
    static POOL: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());
    let process = std::process::id();
    loop {
        let current = POOL.load(Ordering::Acquire);
        // SAFETY: POOL is null or holds a box that is never freed.
        if let Some(pool) = unsafe { current.as_ref() }.filter(|pool| pool.process == process) {
            return pool.workers.as_ref();
        }
        let workers = rayon::ThreadPoolBuilder::new().thread_name(|n| format!("frontier-opd-{n}")).build().ok();
        let fresh = Box::into_raw(Box::new(Pool { process, workers }));
        if POOL.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread won, so `fresh` was never shared.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

/// How many threads to use for work that can keep `useful` of them busy. Small work starts no pool.
pub(crate) fn count(requested: Option<usize>, useful: usize) -> usize {
    match requested.unwrap_or(usize::MAX).min(useful) {
        0 | 1 => 1,
        wanted => wanted.min(pool().map_or(1, rayon::ThreadPool::current_num_threads)),
    }
}

/// Runs `work` on `threads` threads, each taking its next job from `jobs` when it is ready for one.
/// The caller is one of them, so work starts before any thread has woken.
pub(crate) fn share<J>(
    threads: usize,
    mut jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(&mut dyn Iterator<Item = J>) + Sync,
) {
    let Some(pool) = (threads > 1).then(pool).flatten() else { return work(&mut jobs) };
    let jobs = Mutex::new(jobs.fuse());
    let run = || work(&mut std::iter::from_fn(|| jobs.lock().unwrap_or_else(PoisonError::into_inner).next()));
    pool.in_place_scope(|scope| {
        for _ in 1..threads {
            scope.spawn(|_| run());
        }
        run();
    });
}

/// Like [`share`], but for jobs that may wait for input. The threads are this call's own, so a pipe that goes silent
/// holds up no other work. Their number doubles with each job that the caller takes, so a small input starts few.
#[cfg(feature = "files")]
pub(crate) fn share_apart<J>(
    threads: usize,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(&mut dyn Iterator<Item = J>) + Sync,
) {
    let jobs = Mutex::new(jobs.fuse());
    let next_job = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
    let help = || work(&mut std::iter::from_fn(next_job));
    std::thread::scope(|scope| {
        let mut started = 1;
        work(&mut std::iter::from_fn(next_job).inspect(|_| {
            let wanted = threads.min(2 * started);
            for number in started..wanted {
                let helper = std::thread::Builder::new().name(format!("frontier-opd-read-{number}"));
                // If the system refuses a thread, the others do its share.
                let _ = helper.spawn_scoped(scope, help);
            }
            started = wanted;
        }));
    });
}
