//! The `forebear` command.

/// The engine frees and takes large buffers at every layer, and the system allocator would hand
/// each back to the kernel and fault it in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    forebear::cli::main()
}
