//! The CPU path allocates nothing that grows with the token count. Alone in its program, since it counts every thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use frontier_opd::bench::synthetic::{Pattern, Sample};
use frontier_opd::{DType, Options, response_scores};

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Ordering::Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static COUNTING: Counting = Counting;

#[test]
fn scoring_allocates_only_its_outputs() {
    let options = Options { threads: Some(2), ..Options::default() };
    for dtype in [DType::F32, DType::BF16, DType::F64] {
        let padded = || Sample::new(1, (64, 65_536), dtype, Pattern::Holed, DType::Bool);
        for sample in [padded(), padded().packed()] {
            let batch = sample.batch().unwrap();
            let allocated = || {
                let before = ALLOCATED.load(Ordering::Relaxed);
                response_scores(&batch, &options).unwrap();
                ALLOCATED.load(Ordering::Relaxed) - before
            };
            // The first calls also start the threads.
            let least = (0..5).map(|_| allocated()).min().unwrap();
            assert!(least < 8192, "{least} bytes for 64 responses of {dtype:?}");
        }
    }
}
