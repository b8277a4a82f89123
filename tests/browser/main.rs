//! The report in a real browser: `chromium` on the PATH, or the program that `CHROMIUM` names.

#[allow(dead_code)]
#[path = "../cli/support.rs"]
mod support;

/// scripts/test tells the tests that need a browser by this name.
#[path = "."]
mod chromium {
    mod batch;
    mod finding;
    mod run_folder;
    mod steps;
    mod text;
}

use std::process::Command;

use serde_json::{Value, json};
use support::*;

/// Loads `page`, and returns the value of `probe`, the body of an async JavaScript function.
fn browse(page: &str, probe: &str) -> Value {
    browse_with("--window-size=1280,900", page, probe)
}

fn browse_with(flag: &str, page: &str, probe: &str) -> Value {
    let listen = "<script>const errors = []; addEventListener('error', (event) => errors.push(event.message));\
        addEventListener('securitypolicyviolation', (event) => errors.push(event.blockedURI));</script><style>";
    let finish = format!("<script>{}finish(async () => {{ {probe} }});</script></body>", include_str!("probe.js"));
    let folder = Folder::new();
    folder.write("report.html", page.replacen("<style>", listen, 1).replace("</body>", &finish));
    let mut browser = Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
    browser.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
    browser.args(["--disable-background-networking", "--disable-component-update", "--virtual-time-budget=9000", flag]);
    // Chromium refuses to start as root with its sandbox.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&folder.path("report.html").metadata().unwrap()) == 0 {
        browser.arg("--no-sandbox");
    }
    browser.arg(format!("--user-data-dir={}", folder.path("profile").display()));
    let dom =
        Ran::from(browser.arg("--dump-dom").arg(folder.path("report.html")).output().expect("Chromium starts")).ok();
    let result = dom.split_once("<body>RESULT ").expect("the probe ran").1.rsplit_once(" END").unwrap().0;
    let mut result: Value = serde_json::from_str(result).unwrap();
    assert_eq!(result["errors"], json!([]));
    result["found"].take()
}
