//! The small cases and the real rollouts, against answers worked out in exact arithmetic.

use serde_json::Value;

use crate::doors::through_every_door;
use crate::support::*;

fn cases_hold(device: &str) {
    let entries = std::fs::read_dir(in_repository("tests/cases")).unwrap();
    let cases: Vec<_> = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(cases.len() >= 13);
    for case in cases {
        println!("{}", case.display());
        let expected: Value = serde_json::from_slice(&std::fs::read(case.join("expected.json")).unwrap()).unwrap();
        let words = |field: &str| expected[field].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
        let [rollouts, trials] =
            ["rollouts.jsonl", "trials.jsonl"].map(|name| std::fs::read_to_string(case.join(name)).unwrap_or_default());
        let command = words("args").chain(["--device", device]).collect::<Vec<_>>().join(" ");
        let doors = through_every_door(&command, &rollouts, &trials, |ran| match expected["output"].as_array() {
            Some(output) => assert_rows(&ran.rows(), output),
            None => ran.fails(&words("error").collect::<Vec<_>>()),
        });
        // Arrays cannot hold two sides of unequal lengths.
        assert_eq!(doors, if case.ends_with("unequal-lengths") { 3 } else { 4 });
    }
}

fn real_results_hold(device: &str) {
    for (command, files) in [("score", "ROLLOUTS"), ("select", "ROLLOUTS"), ("accept", "ROLLOUTS TRIALS")] {
        let found = run(&format!("{command} {files} --device {device}")).ok();
        assert_rows(&parse(&found), &load(&in_repository(&format!("examples/data/expected-{command}.jsonl"))));
        assert_eq!(found, run(&format!("{command} {files} --device reference")).ok());
    }
}

#[test]
fn on_the_cpu() {
    for device in ["auto", "cpu", "reference"] {
        cases_hold(device);
        real_results_hold(device);
    }
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn on_cuda() {
    cases_hold("cuda");
    real_results_hold("cuda:0");
    assert_eq!(run("diagnostic --device cuda").rows()[0]["checks"]["bits_equal_reference"], true);
    let folder = Folder::new();
    folder.write("mixed", std::fs::read(in_repository("tests/files/mixed.safetensors")).unwrap());
    // Long enough for several threads to share the device.
    folder.write("long", std::fs::read(ROLLOUTS).unwrap().repeat(8));
    assert_eq!(folder.run("score mixed long --gaps --device cuda").ok(), folder.run("score mixed long --gaps").ok());
}

#[test]
fn an_absent_device_is_an_error_even_with_nothing_to_score() {
    for command in ["score ROLLOUTS", "select -", "check ROLLOUTS", "pool ROLLOUTS TRIALS", "diagnostic"] {
        run(&format!("{command} --device cuda:99")).fails(&["cuda:99"]);
    }
}
