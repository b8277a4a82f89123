//! The method itself: the frontier, verdicts and the pool. It sees a few numbers a response, and no tokens.

pub(crate) mod bridge;
pub(crate) mod frontier;
pub(crate) mod mean;
pub(crate) mod pool;
pub(crate) mod state_key;
pub(crate) mod turns;
