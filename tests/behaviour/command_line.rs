//! The binary, as a user runs it.

use std::path::Path;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};

use crate::support::{Llama, fixture, forebear, items, serve};

/// The exit code, standard output and standard error.
fn run(folder: &Path, arguments: &str) -> (i32, String, String) {
    let output = forebear(folder, arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn family() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let models = [
        ("parent", Llama::new(1)),
        ("child", Llama::new(1).with_layers(&[0, 2])),
        ("stranger", Llama::new(2)),
        ("narrow", Llama::sized(3, 2, 40)),
    ];
    models.iter().for_each(|(name, model)| model.write(&folder.path().join(name)));
    folder
}

#[test]
fn attribute_needs_no_set_up_and_its_exit_code_tells_the_outcome() {
    let folder = family();
    let (code, text, _) = run(folder.path(), "attribute child --against stranger --against ./parent");
    assert!(code == 0 && text.starts_with("DERIVED: child descends from ./parent"), "{text}");
    assert!(text.contains("parent layer       0   2"), "{text}");
    let (code, text, _) = run(folder.path(), "attribute child --against stranger --depth quick --json");
    assert_eq!((code, &serde_json::from_str::<Value>(&text).unwrap()["verdict"]), (0, &json!("no_match")));
    assert_eq!(run(folder.path(), "attribute child --against narrow --depth quick").0, 3);
    let (code, text, errors) = run(folder.path(), "attribute child --json");
    assert!(code == 1 && text.contains("empty_library") && errors.contains("nothing to compare"));
    assert_eq!(run(folder.path(), "attribute child --depth deep").0, 2);
    assert!(!folder.path().join("data/postgres/data/postmaster.pid").exists());
}

#[test]
fn the_server_starts_again_after_being_killed_and_stops_cleanly() {
    let folder = family();
    let postgres = || {
        Pid::from_raw(
            std::fs::read_to_string(folder.path().join("data/postgres/data/postmaster.pid"))
                .unwrap()
                .lines()
                .next()
                .unwrap()
                .parse()
                .unwrap(),
        )
    };
    let mut server = serve(folder.path(), "serve --listen 127.0.0.1:0");
    let key = run(folder.path(), "key").1;
    assert!(run(folder.path(), "serve --listen 127.0.0.1:0").2.contains("another Forebear"));
    for with_postgres in [false, true] {
        server.kill().unwrap();
        server.wait().unwrap();
        if with_postgres {
            kill(postgres(), Signal::SIGKILL).unwrap();
        }
        server = serve(folder.path(), "serve --listen 127.0.0.1:0");
        // The server has no model roots, so the folders reach it as uploads.
        let (code, text, errors) = run(folder.path(), "attribute child --against parent --depth quick --json");
        assert_eq!((code, &serde_json::from_str::<Value>(&text).unwrap()["parent"]), (0, &json!("parent")), "{errors}");
    }
    assert_eq!(run(folder.path(), "key").1, key);
    assert!(crate::support::files_under(&folder.path().join("data/blobs")).is_empty());

    kill(Pid::from_raw(server.id() as i32), Signal::SIGTERM).unwrap();
    let output = server.wait_with_output().unwrap();
    assert!(output.status.success() && !String::from_utf8(output.stderr).unwrap().contains(key.trim()));
    assert!(!folder.path().join("data/postgres/data/postmaster.pid").exists());
}

#[test]
fn run_needs_no_database_and_reads_sets_from_paths() {
    let folder = tempfile::tempdir().unwrap();
    let probes = concat!(env!("CARGO_MANIFEST_DIR"), "/assets/probes.json");
    let request =
        json!({"model": format!("file:{}", fixture("gpt2").display()), "probe_set": probes, "groups": ["cats"]});
    std::fs::write(folder.path().join("request.json"), format!("\u{feff}{request}")).unwrap();
    let (code, text, errors) = run(folder.path(), "run sweep request.json --artifacts out");
    assert_eq!(code, 0, "{errors}");
    assert_eq!(items(&serde_json::from_str::<Value>(&text).unwrap()["cells"]).len(), 18);
    assert!(folder.path().join("out/grid.csv").exists() && !folder.path().join("data").exists());
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("settings.toml"), "data_dir = 'by-file'").unwrap();
    assert!(
        forebear(folder.path(), "key --config settings.toml")
            .env_remove("FOREBEAR_DATA_DIR")
            .output()
            .unwrap()
            .status
            .success()
    );
    run(folder.path(), "key --config settings.toml");
    run(folder.path(), "key --config settings.toml --data-dir by-flag");
    assert!(["by-file", "data", "by-flag"].iter().all(|name| folder.path().join(name).join("admin.key").exists()));
    std::fs::write(folder.path().join("settings.toml"), "data_folder = 'typo'").unwrap();
    assert!(run(folder.path(), "key --config settings.toml").2.contains("data_folder"));
}
