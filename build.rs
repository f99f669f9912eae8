//! Migrations and the dashboard are compiled into the binary, so a new file of either must trigger a build.

fn main() {
    println!("cargo:rerun-if-changed=migrations");
    println!("cargo:rerun-if-changed=assets/dashboard");
}
