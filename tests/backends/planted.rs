//! Bugs planted in the kernels make the suite fail on the stand-in driver.
//!
//! All of them are compiled into one copy of the PTX, each behind `BUG`, which is true only when
//! STANDIN_BUG is that bug's number.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::standin::run_alone;

struct Bug {
    name: &'static str,
    /// Text that occurs once in kernels/, and what replaces it.
    edit: [&'static str; 2],
    /// The test that must fail, and what it must print.
    caught: [&'static str; 2],
}

const LENGTHS: &str = "parity::lengths_around_every_boundary::cuda";
const ALIGNMENTS: &str = "parity::every_alignment::cuda";
const BOUNDS: &str = "faults::bounds_are_exact::cuda";
const LAUNCHES: &str = "parity::no_launch_shape_changes_a_bit";
const SCANS: &str = "parity::no_scan_changes_a_bit";
const VOCABULARIES: &str = "logits::vocabularies_around_every_boundary::cuda";

const BUGS: &[Bug] = &[
    Bug {
        name: "reads past the end",
        edit: ["tail_tokens && !can_load_chunk(", "!BUG && tail_tokens && !can_load_chunk("],
        caught: [LENGTHS, "out-of-bounds read"],
    },
    Bug {
        name: "reads before the start",
        edit: ["lead_tokens && !can_load_chunk(", "!BUG && lead_tokens && !can_load_chunk("],
        caught: [ALIGNMENTS, "stand-in driver: "],
    },
    Bug {
        name: "assumes that the teacher is aligned",
        edit: ["if (is_aligned_in<TeacherChunk>(", "if (BUG || is_aligned_in<TeacherChunk>("],
        caught: [ALIGNMENTS, "misaligned access"],
    },
    Bug {
        name: "writes past the last response",
        edit: ["index < args.responses && !is_queued()", "index < args.responses + BUG && !is_queued()"],
        caught: [LENGTHS, "cuda:0 failed while"],
    },
    Bug {
        name: "merges a team with no barrier",
        edit: ["= totals;\n  __syncthreads();", "= totals;\n  if (!BUG) __syncthreads();"],
        caught: [LAUNCHES, "shared memory"],
    },
    Bug {
        name: "leaves before a shuffle",
        edit: ["  merge_team(totals, team);", "if (BUG && index >= args.responses) return;\nmerge_team(totals, team);"],
        caught: [LENGTHS, "never reaches the warp collective"],
    },
    Bug {
        name: "prefetches past the mask",
        edit: ["later_row < args.rows &&", "(BUG || later_row < args.rows) &&"],
        caught: [BOUNDS, "out-of-bounds read"],
    },
    Bug {
        name: "scans past the end",
        edit: ["token + LANE_TOKENS <= array_tokens", "BUG || token + LANE_TOKENS <= array_tokens"],
        caught: [SCANS, "out-of-bounds read"],
    },
    Bug {
        name: "overwrites running sums that are still being read",
        edit: ["__syncwarp();  // every lane has read", "if (!BUG) __syncwarp();  //"],
        caught: [SCANS, "a race with a read"],
    },
    Bug {
        name: "reads running sums that are still being written",
        edit: ["__syncwarp();  // every lane has written", "if (!BUG) __syncwarp();  //"],
        caught: [SCANS, "shared memory"],
    },
    Bug {
        name: "trusts a doubtful tile",
        edit: ["is_in_tile && !is_valid", "!BUG && is_in_tile && !is_valid"],
        caught: [SCANS, "differs"],
    },
    Bug {
        name: "writes the gaps of a later warp's tokens",
        edit: ["before_end & from_begin)", "(BUG ? 0xff : before_end) & from_begin)"],
        caught: [SCANS, "FAILED"],
    },
    Bug {
        name: "leaves a slice out of the queue",
        edit: ["divide_up(tokens, SLICE_TOKENS)", "divide_up(tokens, SLICE_TOKENS) - (BUG && tokens > SLICE_TOKENS)"],
        caught: [LAUNCHES, "differs"],
    },
    Bug {
        name: "writes before the last slice has arrived",
        edit: ["+ slices != all_slices", "+ slices != (BUG ? slices : all_slices)"],
        caught: [LAUNCHES, "differs"],
    },
    Bug {
        name: "counts a fault's place from its piece",
        edit: ["response.first_token + token", "(BUG ? 0 : response.first_token) + token"],
        caught: [LAUNCHES, "differs"],
    },
    Bug {
        name: "drops a response that the queue has no room for",
        edit: ["args.queue_room) return false;", "args.queue_room) return BUG;"],
        caught: ["parity::overlapping_spans::cuda", "FAILED"],
    },
    Bug {
        name: "subtracts in f32",
        edit: [
            "of(double(student) - double(teacher))",
            "of(BUG ? student - teacher : double(student) - double(teacher))",
        ],
        caught: [LENGTHS, "differs"],
    },
    Bug {
        name: "gives 0 for an invalid gap",
        edit: ["float(gap) : quiet_nan_f32()", "float(gap) : BUG ? 0 : quiet_nan_f32()"],
        caught: [BOUNDS, "a byte of the gaps differs"],
    },
    Bug {
        name: "misses a teacher's stand-in",
        edit: ["fabsf(student) + fabsf(teacher);", "fabsf(student) + (BUG ? 0 : fabsf(teacher));"],
        caught: [BOUNDS, "differs"],
    },
    Bug {
        name: "adds masked values",
        edit: ["if (active != WHOLE_STEP) {", "if (!BUG && active != WHOLE_STEP) {"],
        caught: [LENGTHS, "differs"],
    },
    Bug {
        name: "overflows",
        edit: ["if (absolute_low >> LOW_BITS) carry();", "if (!BUG && absolute_low >> LOW_BITS) carry();"],
        caught: ["parity::sums_past_64_bits::cuda", "differs"],
    },
    Bug {
        name: "has 32-bit offsets",
        edit: ["data + row * pitch +", "data + (BUG ? u32(row * pitch) : row * pitch) +"],
        caught: ["large::a_row_stride_past_2_31::cuda", "FAILED"],
    },
    Bug {
        name: "pads logits with zeros",
        edit: ["WORDS] = MINUS_INFINITY;", "WORDS] = BUG ? 0 : MINUS_INFINITY;"],
        caught: [VOCABULARIES, ", not "],
    },
    Bug {
        name: "reads past a row of logits",
        edit: ["max((vocab - 2) / COUNT", "max((vocab - (BUG ? 0 : 2)) / COUNT"],
        caught: [VOCABULARIES, "out-of-bounds read"],
    },
    Bug {
        name: "does not shift a row by half a word",
        edit: ["SIZE == 4 ? 0 : u32(u64(row))", "SIZE == 4 || BUG ? 0 : u32(u64(row))"],
        caught: [VOCABULARIES, ", not "],
    },
    Bug {
        name: "starts the maximum at -inf",
        edit: [
            "constexpr float LOWEST_FLOAT = -3.402823466e38f;",
            "#define LOWEST_FLOAT (BUG ? -INFINITY : -3.402823466e38f)",
        ],
        caught: ["logits::tiles_of_minus_infinity::cuda", "FAILED"],
    },
    Bug {
        name: "forgets the other side's rise",
        edit: ["fma(double(fall[1 - s]),", "fma(double(BUG ? 0 : fall[1 - s]),"],
        caught: ["divergence::rows_without_weight_are_not_read::cuda", "reverse_kl of row"],
    },
    Bug {
        name: "misses mass that faces -inf",
        edit: ["if (logit[1 - s] == minus_infinity())", "if (!BUG && logit[1 - s] == minus_infinity())"],
        caught: ["divergence::minus_infinity::cuda", ", not inf"],
    },
];

const PLANTED: &str = r#"
__device__ __forceinline__ bool planted(unsigned bug) {
  unsigned chosen;
  asm("mov.u32 %0, %%envreg0;" : "=r"(chosen));
  return chosen == bug;
}
"#;

fn compile_with_bugs(folder: &Path) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut planted = [0; BUGS.len()];
    for entry in fs::read_dir(root.join("kernels")).unwrap().map(Result::unwrap) {
        if entry.path().extension().is_some_and(|kind| kind == "cu" || kind == "cuh") {
            let mut source = fs::read_to_string(entry.path()).unwrap();
            for ((bug, count), number) in BUGS.iter().zip(&mut planted).zip(1..) {
                *count += source.matches(bug.edit[0]).count();
                source = source.replace(bug.edit[0], &bug.edit[1].replace("BUG", &format!("planted({number})")));
            }
            fs::write(folder.join(entry.file_name()), source).unwrap();
        }
    }
    assert_eq!(planted, [1; BUGS.len()], "each edit must apply once");
    fs::write(folder.join("planted.cuh"), PLANTED).unwrap();
    let mut nvcc = Command::new(root.join("scripts/with-toolkit"));
    nvcc.args(["nvcc", "-ptx", "-std=c++17", "-O3", "-arch=compute_80", "-include", "planted.cuh", "kernels.cu"]);
    assert!(nvcc.current_dir(folder).status().unwrap().success());
}

#[test]
#[ignore = "needs the repository and its CUDA toolkit: run under scripts/with-standin"]
fn every_planted_bug_is_caught() {
    let folder = tempfile::tempdir().unwrap();
    compile_with_bugs(folder.path());
    let run = |number: usize, test: &str| {
        let ptx = folder.path().join("kernels.ptx");
        run_alone(test, &[("STANDIN_PTX", ptx.into()), ("STANDIN_BUG", number.to_string().into())])
    };
    let (passed, printed) = run(0, BOUNDS);
    assert!(passed, "with no bug switched on:\n{printed}");
    for (Bug { name, caught: [test, symptom], .. }, number) in BUGS.iter().zip(1..) {
        let (passed, printed) = run(number, test);
        assert!(!passed && printed.contains(symptom), "a kernel that {name} was not caught:\n{printed}");
    }
}
