//! One decoder forward pass over packed tokens: capture, patch and resume.

mod batch;
mod block;
mod compute;
mod cpu;
mod model;
mod pass;
mod portable;
mod routing;
mod spans;
mod states;

pub use batch::{Batch, RowId};
pub use compute::{Compute, DeviceChoice};
pub use model::Model;
pub use pass::Pass;
pub use spans::{Site, Spanned};
pub use states::{PromptStates, States};
