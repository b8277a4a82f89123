//! Streams, contexts and the errors of a device.

use cudarc::driver::result::ctx;
use frontier_opd::bench::synthetic::{Pattern, Sample};
use frontier_opd::cuda::{DeviceMemory, Gpu, Launch, Outputs};
use frontier_opd::{Batch, DType, Device, Error, Logits, OnInvalid, Options, View, response_scores};

use crate::backend::{Backend, assert_same_bits, poisoned, stream};

fn sample() -> Sample {
    Sample::new(1, (9, 300), DType::F32, Pattern::Ragged, DType::Bool)
}

#[test]
fn an_absent_gpu_is_an_error() {
    let error = response_scores(&sample().batch().unwrap(), &Options::on(Device::Cuda(99))).unwrap_err();
    assert!(matches!(&error, Error::Device(message) if message.starts_with("cuda:99 is not available: ")), "{error}");
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn running_out_of_memory_is_an_error_that_passes() {
    let error = stream().alloc(1 << 44).unwrap_err().to_string();
    assert!(error.starts_with("cuda:0 ran out of memory while allocating 17592186044416 bytes"), "{error}");
    assert_eq!(Backend::Resident(None).scores(&sample().batch().unwrap()).len(), 9);
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn the_threads_context_is_left_as_it_was() {
    let sample = sample();
    Backend::gpus().iter().for_each(|backend| assert_eq!(backend.scores(&sample.batch().unwrap()).len(), 9));
    assert_eq!(ctx::get_current().unwrap(), None);
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn a_callers_pointers_and_stream_are_used_in_order() {
    let (sample, producer, consumer) = (sample(), stream(), stream());
    let buffers = sample.arrays().map(|bytes| producer.upload(bytes).unwrap());
    let view = |index: usize, dtype| {
        // SAFETY: the buffers outlive the wait at the end.
        let memory =
            unsafe { DeviceMemory::from_raw(0, buffers[index].memory().address(), sample.arrays()[index].len()) };
        View::strided(memory, dtype, 9, 300, 300).unwrap()
    };
    let batch = Batch::padded(view(0, DType::F32), view(1, DType::F32)).unwrap().with_mask(view(2, DType::Bool));
    // SAFETY: `producer` outlives it.
    let borrowed = unsafe { Gpu::open(0).unwrap().borrow_stream(producer.handle()) };
    let results = poisoned(&producer, 9 * Outputs::RESPONSE_BYTES);
    let outputs = Outputs::within(results.memory(), None);
    borrowed.enqueue_scores(&batch.unwrap(), &outputs, None).unwrap();
    consumer.wait_for(&borrowed).unwrap();
    let expected = Backend::reference().scores(&sample.batch().unwrap());
    assert_same_bits(&consumer.download_scores(&outputs).unwrap(), &expected, "another stream");
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn buffers_outlive_the_work_of_other_streams() {
    let (sample, owner, users) = (sample(), stream(), [stream(), stream()]);
    let resident = owner.upload_batch(&sample.batch().unwrap()).unwrap();
    let (rows, ids) = (owner.upload(&[0f32; 4]).unwrap(), owner.upload(&[3i32]).unwrap());
    // Nothing has waited for these allocations yet.
    let [first, second, logprob] = [189, 189, 4].map(|len| owner.alloc(len).unwrap());
    let outputs = [&first, &second].map(|results| Outputs::within(results.memory(), None));
    for (user, outputs) in users.iter().zip(&outputs) {
        user.enqueue_scores(&resident.batch(), outputs, None).unwrap();
    }
    let logits = Logits::new(View::row(rows.memory(), DType::F32), View::row(ids.memory(), DType::I32)).unwrap();
    users[1].enqueue_logprobs(&logits, logprob.memory()).unwrap();

    drop((resident, rows, ids));
    owner.synchronize().unwrap();
    let expected = Backend::reference().scores(&sample.batch().unwrap());
    for (user, outputs) in users.iter().zip(&outputs) {
        assert_same_bits(&user.download_scores(outputs).unwrap(), &expected, "dropped inputs");
    }
    approx::assert_abs_diff_eq!(users[1].download::<f32>(logprob.memory()).unwrap()[0], -4f32.ln(), epsilon = 1e-5);
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn gaps_can_stay_on_the_gpu() {
    let (sample, stream) = (sample(), stream());
    let resident = stream.upload_batch(&sample.batch().unwrap()).unwrap();
    let (gaps, scores) = stream.token_gaps(&resident.batch(), OnInvalid::Raise).unwrap();
    let expected = Backend::reference().score(&sample.batch().unwrap(), OnInvalid::Raise, true).unwrap();
    assert_same_bits(&scores, &expected.0, "own buffers");
    assert_eq!(stream.download::<u8>(gaps.memory()).unwrap(), expected.1);
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn outputs_and_launch_shapes_are_checked() {
    let (sample, stream) = (sample(), stream());
    let (resident, results) = (stream.upload_batch(&sample.batch().unwrap()).unwrap(), poisoned(&stream, 200));
    let refusal = |memory, launch| {
        stream.enqueue_scores(&resident.batch(), &Outputs::within(memory, None), launch).unwrap_err().to_string()
    };
    let part = |range| results.memory().slice(range);
    assert_eq!(refusal(part(0..168), None), "the output for disagreement has 64 bytes, but needs 72");
    assert_eq!(refusal(part(4..193), None), "the output for disagreement must be aligned to 8 bytes");
    assert!(
        refusal(part(0..189), Some(Launch { group: 1, team: Some(3), limit: 1 })).contains("a team is a power of two")
    );
    // SAFETY: the memory is refused before it is used.
    let elsewhere = unsafe { DeviceMemory::from_raw(1, results.memory().address(), 189) };
    assert_eq!(refusal(elsewhere, None), "an array is on cuda:1, but the stream is on cuda:0");
}
