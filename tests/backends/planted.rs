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
const VOCABULARIES: &str = "logits::vocabularies_around_every_boundary::cuda";

const BUGS: &[Bug] = &[
    Bug {
        name: "reads past the end",
        edit: ["tail && !can_load(", "!BUG && tail && !can_load("],
        caught: [LENGTHS, "out-of-bounds read"],
    },
    Bug {
        name: "reads before the start",
        edit: ["lead && !can_load(", "!BUG && lead && !can_load("],
        caught: [ALIGNMENTS, "stand-in driver: "],
    },
    Bug {
        name: "assumes that the teacher is aligned",
        edit: ["found.teacher, team, false)", "found.teacher, team, BUG)"],
        caught: [ALIGNMENTS, "misaligned access"],
    },
    Bug {
        name: "writes past the last response",
        edit: ["threadIdx.x < responses;", "threadIdx.x < responses + BUG;"],
        caught: [LENGTHS, "cuda:0 failed while"],
    },
    Bug {
        name: "has no barrier",
        edit: ["end, run);\n  __syncthreads();", "end, run);\n  if (!BUG) __syncthreads();"],
        caught: [LAUNCHES, "shared memory"],
    },
    Bug {
        name: "leaves before a shuffle",
        edit: [
            "if (__any_sync(ALL_LANES, is_last))",
            "if (BUG && at > own_end) break;\nif (__any_sync(ALL_LANES, is_last))",
        ],
        caught: [LENGTHS, "never reaches the warp collective"],
    },
    Bug {
        name: "leaves a part out of the queue",
        edit: ["index < count && first", "index + BUG < count && first"],
        caught: [LAUNCHES, "read of uninitialised device memory"],
    },
    Bug {
        name: "writes before the last part has arrived",
        edit: ["1u) != count - 1", "1u) != (BUG ? 0 : count - 1)"],
        caught: [LAUNCHES, "differs"],
    },
    Bug {
        name: "drops a group that the queue has no room for",
        edit: ["return has_room;", "return has_room || BUG;"],
        caught: ["parity::overlapping_spans::cuda", "FAILED"],
    },
    Bug {
        name: "subtracts in f32",
        edit: ["added.add(double(s) - double(t));", "added.add(BUG ? s - t : double(s) - double(t));"],
        caught: [LENGTHS, "differs"],
    },
    Bug {
        name: "gives 0 for an invalid gap",
        edit: ["float(gap) : quiet_nan_f32()", "float(gap) : BUG ? 0 : quiet_nan_f32()"],
        caught: [BOUNDS, "a byte of the gaps differs"],
    },
    Bug {
        name: "misses a teacher's stand-in",
        edit: ["fabsf(s) + fabsf(t);", "fabsf(s) + (BUG ? 0 : fabsf(t));"],
        caught: [BOUNDS, "differs"],
    },
    Bug {
        name: "adds masked values",
        edit: ["if (active != ALL_ACTIVE) {", "if (!BUG && active != ALL_ACTIVE) {"],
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
