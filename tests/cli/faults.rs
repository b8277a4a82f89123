//! Files cut short, lying headers, full disks, interrupts and closed pipes. Earlier output must survive them all.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn an_output_named_for_another_format_is_refused() {
    let folder = Folder::new();
    for name in ["out.parquet.gz", "out.npz", "out.CSV"] {
        folder.run(&format!("score ROLLOUTS -o {name}")).ends(2, &[name, "plain text"]);
    }
    folder.run("score ROLLOUTS --format table -o out.parquet").ends(2, &["cannot hold a table"]);
    folder.run("report ROLLOUTS -o out.parquet").ends(2, &["cannot hold an HTML page"]);
    assert!(folder.names().is_empty());
}

#[test]
fn a_file_cut_short_says_so_and_the_earlier_output_stays() {
    let rollouts = std::fs::read(ROLLOUTS).unwrap();
    let sample = |name| std::fs::read(in_repository(&format!("tests/files/{name}"))).unwrap();
    let array = Value::from(load(ROLLOUTS)).to_string().into_bytes();
    let folder = Folder::new();
    folder.write("out", "earlier");
    for whole in
        [gzip(&rollouts), zstd(&rollouts), array, sample("mask.safetensors"), sample("compressed.npz"), rollouts]
    {
        for end in [20, whole.len() / 3, whole.len() / 2, whole.len() - 9, whole.len() - 2] {
            folder.write("in", &whole[..end]).run("score in -o out").fails(&["error: in", "cut short"]);
        }
    }
    folder
        .write("in", Value::from(load(ROLLOUTS)).to_string().trim_end_matches(']'))
        .run("score in -o out")
        .fails(&["no closing"]);
    assert_eq!((folder.read("out"), folder.names()), ("earlier".into(), vec!["in".into(), "out".into()]));
}

#[test]
fn a_line_cut_anywhere_is_an_error() {
    let line = visit(0, "é\n", 1.5, json!({"mask": [true], "x": null, "y": -1e-7})).to_string();
    let folder = Folder::new();
    for end in 1..line.len() {
        folder.write("in", &line.as_bytes()[..end]);
        let error = frontier_opd::io::read_rollouts(&[folder.path("in")], &Default::default()).unwrap_err().to_string();
        assert!(error.contains("line 1") && error.contains("cut short"), "{end}: {error}");
    }
}

#[test]
fn a_header_that_lies_is_refused() {
    let array = |shape: Value, offsets: [u64; 2]| json!({"dtype": "F32", "shape": shape, "data_offsets": offsets});
    let empty = array(json!([1u64 << 50, 0]), [0, 0]);
    for (header, bytes, message) in [
        (json!({"student_logp": array(json!([1000]), [0, 8])}), 8, "invalid shape"),
        (json!({"student_logp": array(json!([1000]), [0, 4000])}), 8, "describes 4,000 bytes of data, but 8 bytes"),
        (json!({"student_logp": array(json!([2]), [8, 0])}), 8, "invalid offset"),
        (json!({"a": array(json!([2]), [0, 8]), "b": array(json!([2]), [4, 12])}), 12, "invalid offset"),
        (json!({"student_logp": array(json!([1u64 << 62, 1u64 << 62]), [0, 8])}), 8, "overflow"),
        (json!({"student_logp": empty, "teacher_logp": empty}), 0, "rows of no tokens"),
    ] {
        pipe("score -", with_header(&header, &vec![0; bytes])).fails(&[message]);
    }
    let header = |shape: &str| format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({shape}), }}");
    for (header, message) in [
        (header("1000000000000,"), "does not hold the 4,000,000,000,000 bytes"),
        (header("1,"), "does not hold the 4 bytes"),
        (header("9999999999999, 9999999999999"), "claims the shape"),
        (header("-2,"), "bad header"),
        (header(&"(".repeat(5000)), "bad header"),
        (" ".repeat(20_000), "over the limit"),
    ] {
        pipe("score -", npz(&header, &[0; 8])).fails(&[message]);
    }
    let mut damaged = std::fs::read(in_repository("tests/files/plain.npz")).unwrap();
    damaged[200] ^= 1;
    pipe("score -", damaged).fails(&["damaged", "checksum"]);
}

#[test]
fn half_a_pool_is_never_printed() {
    pipe("pool ROLLOUTS -", std::fs::read_to_string(TRIALS).unwrap() + "{").fails(&["line 33"]);
}

#[cfg(target_os = "linux")]
mod on_linux {
    use std::io::{Read, Write};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn an_output_that_is_also_an_input_loses_nothing() {
        let (folder, rollouts) = (Folder::new(), std::fs::read_to_string(ROLLOUTS).unwrap());
        folder.write("r", &rollouts);
        symlink("r", folder.path("link")).unwrap();
        for words in [
            "score r -o r",
            "select r -o ./link",
            "pool link TRIALS -o r",
            "report r -o r",
            "check - -o r <r",
            "score r >>r",
        ] {
            folder.shell(&format!("\"$0\" {words}")).ends(2, &["also an input"]);
        }
        assert!(folder.read("r") == rollouts);
    }

    #[test]
    fn a_replaced_file_keeps_its_links_and_permissions() {
        let folder = Folder::new();
        symlink("out", folder.path("link")).unwrap();
        folder.run("score ROLLOUTS -o link").ends(0, &[]);
        std::fs::set_permissions(folder.path("out"), PermissionsExt::from_mode(0o640)).unwrap();
        folder.run("select ROLLOUTS -o link").ends(0, &[]);
        assert_eq!(folder.read("out"), run("select ROLLOUTS").ok());
        assert!(folder.path("link").is_symlink() && folder.names() == ["link", "out"]);
        assert_eq!(folder.path("out").metadata().unwrap().permissions().mode() & 0o777, 0o640);
        folder.run("select ROLLOUTS -o absent/out").fails(&["absent/out", "No such file"]);
        folder.run("select ROLLOUTS -o .").fails(&["directory"]);
    }

    /// A limit on the size of files fails a write half way, as a full disk does.
    #[test]
    fn a_full_disk_is_an_error_and_the_earlier_output_stays() {
        let folder = Folder::new();
        folder.write("out", "earlier");
        for words in [r#"score "$1""#, r#"select "$1""#, r#"pool "$1" "$2""#, r#"report "$1""#] {
            folder
                .shell(&format!("trap '' XFSZ; ulimit -f 2; \"$0\" {words} -o out"))
                .fails(&["cannot write out", "too large"]);
            folder
                .shell(&format!("\"$0\" {words} >/dev/full"))
                .fails(&["cannot write standard output", "No space left"]);
        }
        assert_eq!((folder.read("out"), folder.names()), ("earlier".into(), vec!["out".into()]));
    }

    #[test]
    fn a_temporary_folder_that_fails_is_named() {
        let values = vec![-1.0; 600_000];
        let side = |name| (name, "F64", &[1, 600_000][..], &values[..]);
        let folder = Folder::new();
        folder.write("in", gzip(safetensors(&[side("student_logp"), side("teacher_logp")])));
        assert_eq!(folder.run("score in").rows()[0]["tokens"], values.len());
        folder.shell(r#"TMPDIR=absent "$0" score in"#).fails(&["cannot hold in in the temporary folder absent"]);
        folder.shell(r#"trap '' XFSZ; ulimit -f 2; "$0" score in"#).fails(&["TMPDIR", "too large"]);
    }

    #[test]
    fn an_interrupt_leaves_the_earlier_output_and_nothing_else() {
        // `nohup` ignores HUP, and a script's background job ignores INT. The other signals must still clean up.
        for (ignored, signal) in [("QUIT", "INT"), ("QUIT", "HUP"), ("HUP", "TERM"), ("INT", "TERM")] {
            let folder = Folder::new();
            let words = format!("--default-signal --ignore-signal={ignored} BINARY score - -o out");
            let mut child = folder.write("out", "earlier").program("env", &words).spawn().unwrap();
            let mut stdin = child.stdin.take().unwrap();
            // More than a pipe holds, so the command is at work once this returns.
            let mut feed = || stdin.write_all(&std::fs::read(ROLLOUTS).unwrap().repeat(10)).unwrap();
            feed();
            folder.shell(&format!("kill -{ignored} {}", child.id())).ok();
            feed();
            assert_eq!(folder.names().len(), 2);
            folder.shell(&format!("kill -{signal} {}", child.id())).ok();
            Ran::from(child.wait_with_output().unwrap()).ends(130, &["interrupted"]);
            assert_eq!((folder.read("out"), folder.names()), ("earlier".into(), vec!["out".into()]));
        }
    }

    #[test]
    fn a_closed_pipe_ends_quietly_but_hides_no_fault() {
        let folder = Folder::new();
        folder.write("long", std::fs::read(ROLLOUTS).unwrap().repeat(20));
        for words in ["score long --gaps", "pool ROLLOUTS TRIALS"] {
            let mut child = folder.command(words).spawn().unwrap();
            child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
            let ran = Ran::from(child.wait_with_output().unwrap());
            assert_eq!((ran.status, &*ran.err), (Some(0), ""));
        }
        let (_, closed) = std::io::pipe().unwrap();
        assert_eq!(folder.command("check long").stdout(closed).output().unwrap().status.code(), Some(1));
    }

    #[test]
    fn a_file_that_is_rewritten_meanwhile_is_an_error() {
        const ROWS: usize = 40_000;
        let json = |value: f64| lines(&[json!({"student_logp": vec![value; 20], "teacher_logp": vec![-9; 20]})]);
        let arrays = |value: f64, rows: usize| {
            let (values, shape) = (vec![value; rows * 20], [rows, 20]);
            safetensors(&[("student_logp", "F32", &shape, &values), ("teacher_logp", "F32", &shape, &values)])
        };
        for (old, new) in [
            (json(-1.0).repeat(ROWS).into_bytes(), json(-2.0).repeat(ROWS).into_bytes()),
            (arrays(-1.0, ROWS), arrays(-2.0, ROWS)),
            (arrays(-1.0, ROWS), arrays(-2.0, 1)),
        ] {
            let folder = Folder::new();
            // The command cannot finish until its output is read.
            let mut child = folder.write("in", old).command("score in").spawn().unwrap();
            child.stdout.as_mut().unwrap().read_exact(&mut [0; 10]).unwrap();
            folder.write("in", new);
            let ran = Ran::from(child.wait_with_output().unwrap());
            assert!(ran.status == Some(1) && ran.err.contains("in: the file changed"), "{}", ran.err);
            assert!(!ran.out.contains("\"disagreement\":7"));
        }
    }

    #[test]
    fn score_streams() {
        let ran = Folder::new().shell(r#"yes '{"student_logp":[-1],"teacher_logp":[-2]}' | "$0" score - | head -n 2"#);
        assert_rows(&ran.rows(), &[json!({"row": 0}), json!({"row": 1})]);
    }
}
