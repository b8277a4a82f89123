//! Apache's crates panic on some damaged files. The readers catch those panics, and return errors in their place.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local!(static IS_CATCHING: Cell<bool> = const { Cell::new(false) });

/// Runs a call of Apache's crates, and gives its error or its panic as text.
pub(super) fn catching<T, E: ToString>(call: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    let was_catching = IS_CATCHING.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(call));
    IS_CATCHING.set(was_catching);
    match outcome {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(_) => Err("its parts contradict each other".into()),
    }
}

/// Whether a panic on this thread, at this moment, would be caught and returned as the error of a damaged file.
///
/// The libraries that decode Parquet and Arrow panic on some damaged files. Rust prints even a panic that is caught,
/// unless the program's panic hook says otherwise. That hook belongs to the program, so this crate leaves it alone.
///
/// ```
/// let print = std::panic::take_hook();
/// std::panic::set_hook(Box::new(move |panic| {
///     if !frontier_opd::io::is_panic_caught() {
///         print(panic);
///     }
/// }));
/// ```
pub fn is_panic_caught() -> bool {
    IS_CATCHING.get()
}
