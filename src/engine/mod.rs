//! One decoder forward pass over packed tokens: capture, patch and resume.

mod bank;
mod batch;
mod block;
mod compute;
mod cpu;
mod device;
mod device_divergence;
mod divergence;
mod effects;
mod model;
mod pass;
mod portable;
mod products;
mod routing;
mod spans;
mod states;

pub use bank::{Bank, Nearest};
pub use batch::{Batch, RowId, runs_within};
pub use compute::Compute;
pub use effects::{Change, Effects, Patched, Watch};
pub use model::Model;
pub use pass::Pass;
pub use spans::{Site, Spanned};
pub use states::{PromptStates, States};
