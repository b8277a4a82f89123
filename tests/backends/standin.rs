//! Machines and moments that only the stand-in driver can stage, and what only it can count.

use std::ffi::{CString, OsString};
use std::path::Path;
use std::process::Command;
use std::{env, fs, ptr, thread};

use cudarc::driver::{result, sys};
use frontier_opd::bench::synthetic::{Pattern, Sample};
use frontier_opd::cuda::{DeviceMemory, Gpu, Outputs, Stream};
use frontier_opd::planes::Models;
use frontier_opd::{Batch, DType, Device, HostBatch, Logits, Options, View, response_scores};

use crate::backend::{Backend, assert_parity, assert_same_bits, poisoned, stream};

/// One of the `Variables` of tests/cuda-standin/standin.h.
fn variable(name: &str) -> *mut u64 {
    // SAFETY: this is the function's type, and the stand-in is never unloaded.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        let find = driver.get::<extern "C" fn(*const std::ffi::c_char) -> *mut u64>("standin_variable");
        let name = CString::new(name).unwrap();
        find.expect("this test needs the stand-in driver")(name.as_ptr())
    }
}

/// Sets a variable, and returns what it was. The test must be alone in its process.
fn exchange(name: &str, value: u64) -> u64 {
    // SAFETY: no other thread is in the driver.
    unsafe { variable(name).replace(value) }
}

/// Runs a test in a process of its own. Returns whether it passed, and what it printed.
pub fn run_alone(test: &str, environment: &[(&str, OsString)]) -> (bool, String) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--ignored", "--exact", test]).env("TEST_IS_ALONE", "1").envs(environment.iter().cloned());
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.success() && printed.contains("1 passed"), printed)
}

/// Starts the calling test again in a process of its own, and runs `body` there.
fn alone_with(environment: impl FnOnce(&Path) -> Vec<(&'static str, OsString)>, body: impl FnOnce()) {
    if env::var_os("TEST_IS_ALONE").is_some() {
        return body();
    }
    let folder = tempfile::tempdir().unwrap();
    let (passed, printed) = run_alone(thread::current().name().unwrap(), &environment(folder.path()));
    assert!(passed, "{printed}");
}

fn alone(body: impl FnOnce()) {
    alone_with(|_| Vec::new(), body);
}

/// Packed, and large enough that a launch needs its queue.
fn sample() -> Sample {
    Sample::new(1, (3, 30_000), DType::F32, Pattern::Ragged, DType::Bool).packed()
}

fn assert_scores(stream: &Stream, outputs: &Outputs, sample: &Sample) {
    let expected = Backend::reference().scores(&sample.batch().unwrap());
    assert_same_bits(&stream.download_scores(outputs).unwrap(), &expected, "the sample");
}

/// Like the CUDA toolkit's: its file is libcuda.so, it calls itself libcuda.so.1, and it answers with error 34.
fn make_stub(folder: &Path) {
    fs::write(folder.join("stub.cpp"), r#"extern "C" int cuDriverGetVersion(int*) { return 34; }"#).unwrap();
    let arguments = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "stub.cpp", "-o", "libcuda.so"];
    assert!(Command::new("g++").args(arguments).current_dir(folder).status().unwrap().success());
}

fn before_the_library_path(folder: &Path) -> Vec<(&'static str, OsString)> {
    let path = format!("{}:{}", folder.display(), env::var("LD_LIBRARY_PATH").unwrap());
    vec![("LD_LIBRARY_PATH", path.into())]
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let environment = |folder: &Path| {
        make_stub(folder);
        before_the_library_path(folder)
    };
    alone_with(environment, || assert_parity(&Backend::gpus(), &sample().batch().unwrap(), false, "behind a stub"));
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn a_stub_in_the_drivers_place_is_named() {
    let environment = |folder: &Path| {
        make_stub(folder);
        fs::copy(folder.join("libcuda.so"), folder.join("libcuda.so.1")).unwrap();
        before_the_library_path(folder)
    };
    alone_with(environment, || {
        let error = Gpu::open(0).unwrap_err().to_string();
        assert!(error.contains("the CUDA toolkit's stub") && error.contains("off LD_LIBRARY_PATH"), "{error}");
    });
}

/// On a device that runs the second of two instructions in place of the first.
fn assert_refused(misreads: &str, what: &str) {
    let environment = |_: &Path| vec![("STANDIN_MISREADS", misreads.into())];
    alone_with(environment, || {
        for _attempt in 0..2 {
            let error = response_scores(&sample().batch().unwrap(), &Options::on(Device::Cuda(0))).unwrap_err();
            let error = error.to_string();
            assert!(error.contains("cuda:0") && error.contains("is refused") && error.contains(what), "{error}");
        }
    });
}

/// On such a device, where only kernels over logits have that instruction. Scores do not probe those, and still work.
fn assert_refused_for_logits(misreads: &str, what: &str) {
    let environment = |_: &Path| vec![("STANDIN_MISREADS", misreads.into())];
    alone_with(environment, || {
        response_scores(&sample().batch().unwrap(), &Options::on(Device::Cuda(0))).unwrap();
        let stream = Gpu::open(0).unwrap().stream().unwrap();
        let (rows, ids) = (stream.upload(&[0.0f32; 4]).unwrap(), stream.upload(&[1i32]).unwrap());
        let logits = Logits::new(View::row(rows.memory(), DType::F32), View::row(ids.memory(), DType::I32)).unwrap();
        for _attempt in 0..2 {
            let logprobs = stream.token_logprobs(&logits, Default::default());
            let error = logprobs.and_then(|_| stream.token_divergences(&logits, &logits, Default::default()));
            let error = error.unwrap_err().to_string();
            assert!(error.contains("cuda:0") && error.contains("is refused") && error.contains(what), "{error}");
        }
    });
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn a_gpu_with_wrong_scores_is_refused() {
    assert_refused("sub.f64 add.f64", "scores");
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn a_gpu_with_wrong_atomics_is_refused() {
    assert_refused("red.global.min.u32 red.global.max.u32", "scores");
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn a_gpu_with_wrong_logprobs_is_refused() {
    assert_refused_for_logits("ex2.approx.ftz.f32 abs.f32", "log-probs of f32 logits");
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn a_gpu_with_wrong_gradients_is_refused() {
    assert_refused_for_logits("cvt.rn.f16x2.f32 cvt.rn.bf16x2.f32", "gradients of f16");
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn a_gpu_needs_no_memory_pool() {
    alone(|| {
        exchange("has_pools", 0);
        assert_parity(&Backend::gpus(), &sample().batch().unwrap(), true, "no pool");
        capture_and_replay();
    });
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn the_pool_keeps_freed_memory_beside_large_buffers_but_not_after_them() {
    alone(|| {
        let stream = stream();
        let call = || {
            drop(stream.alloc(100_000).unwrap());
            stream.synchronize().unwrap();
        };
        let large = stream.alloc(500 << 20).unwrap();
        call();
        exchange("pool_growths", 0);
        (0..5).for_each(|_| call());
        assert_eq!(exchange("pool_growths", 0), 0);
        drop(large);
        call();
        assert!(exchange("pool_reserved", 0) < 80 << 20);
    });
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn a_stream_waits_for_one_of_another_gpu() {
    alone(|| {
        exchange("gpus", 2);
        // SAFETY: a default stream is always live.
        let [first, second] = [0, 1].map(|ordinal| unsafe { Gpu::open(ordinal).unwrap().borrow_stream(0) });
        let sample = sample();
        let (resident, results) = (second.upload_batch(&sample.batch().unwrap()).unwrap(), poisoned(&second, 63));
        let outputs = Outputs::within(results.memory(), None);
        second.enqueue_scores(&resident.batch(), &outputs, None).unwrap();
        exchange("instructions", 0);
        first.wait_for(&second).unwrap();
        first.synchronize().unwrap();
        assert_ne!(exchange("instructions", 0), 0, "the other GPU's kernel has not run");
        assert_scores(&second, &outputs, &sample);
    });
}

/// Captures the first use of the GPU in a graph, as a compiled training step would, and replays it.
fn capture_and_replay() {
    let sample = sample();
    // SAFETY: each handle comes from the driver, and the memory is never freed.
    unsafe {
        result::ctx::set_current(result::primary_ctx::retain(0).unwrap()).unwrap();
        let raw = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        let on_gpu = |bytes: &[u8]| {
            let address = result::malloc_sync(bytes.len()).unwrap();
            result::memcpy_htod_async(address, bytes, raw).unwrap();
            DeviceMemory::from_raw(0, address, bytes.len())
        };
        let (batch, results) = (sample.over(sample.arrays().map(on_gpu)).unwrap(), on_gpu(&[0; 63]));
        let outputs = Outputs::within(results, None);

        result::stream::begin_capture(raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let stream = Gpu::open(0).unwrap().borrow_stream(raw as usize);
        stream.enqueue_scores(&batch, &outputs, None).unwrap();
        let (graph, mut ready) = (result::stream::end_capture(raw).unwrap(), ptr::null_mut());
        sys::cuGraphInstantiateWithFlags(&mut ready, graph, 0).result().unwrap();
        assert_eq!(stream.download::<u8>(results).unwrap(), [0; 63], "a capture runs nothing");
        for _replay in 0..2 {
            stream.write(results, &[0xffu8; 63]).unwrap();
            sys::cuGraphLaunch(ready, raw).result().unwrap();
            assert_scores(&stream, &outputs, &sample);
        }
    }
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn a_call_that_does_not_wait_can_be_captured() {
    alone(capture_and_replay);
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn both_passes_over_logits_can_be_captured() {
    alone(|| {
        let stream = stream();
        let buffers = [&[0f32; 2][..], &[0.0, 3f32.ln()], &[0.0; 10], &[1.0; 10], &[0.0; 2]];
        let buffers = buffers.map(|values| stream.upload(values).unwrap());
        let [student, teacher, results, weights, gradient] = buffers.each_ref().map(|buffer| buffer.memory());
        let logits = |memory| Logits::without_ids(memory, DType::F32, 2, [0, 0], (1, 1)).unwrap();
        let models = Models::pair(logits(student), logits(teacher)).unwrap();
        // SAFETY: each handle comes from the driver, and the buffers outlive the graph's one launch.
        unsafe {
            let (raw, mut ready) = (stream.handle() as sys::CUstream, ptr::null_mut());
            result::ctx::set_current(result::primary_ctx::retain(0).unwrap()).unwrap();
            result::stream::begin_capture(raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
            stream.enqueue_forward(&models, results).unwrap();
            stream.enqueue_backward(&models, results, weights, gradient).unwrap();
            sys::cuGraphInstantiateWithFlags(&mut ready, result::stream::end_capture(raw).unwrap(), 0)
                .result()
                .unwrap();
            assert_eq!(stream.download::<f32>(gradient).unwrap(), [0.0; 2], "a capture runs nothing");
            sys::cuGraphLaunch(ready, raw).result().unwrap();
        }
        // The reverse KL gives a quarter of ln 3, the forward KL 1/2 - 1/4, and the entropy is at its peak.
        let slope = (3f32.ln() + 1.0) / 4.0;
        // The log-sum-exp adds each entry's probability.
        let expected = [0.5 + slope, 0.5 - slope];
        approx::assert_abs_diff_eq!(stream.download::<f32>(gradient).unwrap()[..], expected, epsilon = 1e-4);
    });
}

/// The most instructions that any warp runs to score the batch. A launch cannot be shorter than that warp.
fn longest_warp(batch: &HostBatch) -> u64 {
    stream();
    exchange("longest_warp", 0);
    assert_parity(&[Backend::Resident(None)], batch, false, "counted");
    exchange("longest_warp", 0)
}

#[test]
#[ignore = "needs the stand-in driver: run under scripts/with-standin"]
fn no_length_sets_the_time_of_a_launch() {
    alone(|| {
        let (student, teacher) = (vec![-1f32; 1 << 20], vec![half::bf16::from_f32(-0.5); 1 << 20]);
        let padded = |rows: usize, columns: usize| {
            let (student, teacher) = (&student[..rows * columns], &teacher[..rows * columns]);
            Batch::padded(View::matrix(student, rows, columns).unwrap(), View::matrix(teacher, rows, columns).unwrap())
        };
        // The most that a block is left to do alone.
        let bound = longest_warp(&padded(1, 16_384).unwrap()) * 3 / 2;
        for long in [&[4096][..], &[900_000], &[4096; 200]] {
            let lengths = [&[60; 1000], long, &[60; 1000]].concat();
            let offsets: Vec<i64> = (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect();
            let tokens = offsets[lengths.len()] as usize;
            let packed = Batch::packed(
                View::vector(&student[..tokens]),
                View::vector(&teacher[..tokens]),
                View::vector(&offsets),
            );
            let spans: Vec<i64> = offsets.windows(2).flat_map(|ends| [0, ends[0], ends[1]]).collect();
            let by_spans = padded(1, tokens).unwrap().with_spans(View::matrix(&spans, lengths.len(), 3).unwrap());
            for batch in [packed, by_spans] {
                let found = longest_warp(&batch.unwrap());
                assert!(found <= bound, "{found} instructions, over {bound}, with {} of {}", long.len(), long[0]);
            }
        }
        let by_lengths = padded(4, 1 << 18).unwrap().with_lengths(View::vector(&[60, 1 << 18, 60, 60]));
        assert!(longest_warp(&by_lengths.unwrap()) <= bound);
    });
}
