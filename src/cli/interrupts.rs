//! Ctrl-C and the termination signals remove unfinished output, and exit with status 130.

use std::fs;

use crate::dataset::destination::unfinished;

/// Leaves alone each signal that is ignored or handled already, as under `nohup` or inside another program.
pub fn handle() {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
    let untouched = |&signal: &i32| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_DFL
    };
    let wanted: Vec<_> = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().filter(untouched).collect();
    let Ok(mut signals) = signal_hook::iterator::Signals::new(wanted) else { return };
    std::thread::spawn(move || {
        signals.forever().next();
        // Held to the end, so that no file is put in place meanwhile.
        let paths = unfinished();
        paths.iter().for_each(|path| drop(fs::remove_file(path)));
        let kept = if paths.is_empty() { "" } else { "; the output file is as it was" };
        super::say(format_args!("\nfrontier-opd: interrupted{kept}"));
        std::process::exit(130);
    });
}
