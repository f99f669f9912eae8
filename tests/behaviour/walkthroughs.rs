//! The commands in the manual, run as they are written, with tiny models under the real ones' names.

use std::{fs, path::Path, process::Command};

use serde_json::Value;

use crate::support::{Llama, files_under, fixture, forebear, items, serve, stop};

/// In the order in which a reader would follow them.
const PAGES: [&str; 8] = ["api", "attribution", "zones", "spectral", "reports", "integration", "access", "operations"];

/// Each block of shell, with what defines `api` first, and the rest of its page once there is a reference.
fn script() -> String {
    let blocks = PAGES.map(|page| {
        let text = fs::read_to_string(format!("{}/docs/{page}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
        text.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap().to_owned()).collect::<Vec<_>>()
    });
    assert!(blocks.iter().all(|page| !page.is_empty()));
    [&blocks[0][..1], &blocks[1..].concat(), &blocks[0][1..]].concat().concat()
}

fn furnish(folder: &Path) {
    let (base, commit) = (Llama::new(1), "0".repeat(40));
    let hub = [
        ("HuggingFaceTB--SmolLM2-135M", base.clone()),
        ("HuggingFaceTB--SmolLM2-135M-Instruct", base.clone().noisy(0.1)),
        ("openai-community--gpt2", Llama::new(2)),
        ("distilbert--distilgpt2", Llama::new(3)),
    ];
    for (name, model) in hub {
        let repo = folder.join(format!("hub/models--{name}"));
        model.write(&repo.join("snapshots").join(&commit));
        fs::create_dir(repo.join("refs")).and_then(|()| fs::write(repo.join("refs/main"), &commit)).unwrap();
    }
    for (name, model) in [
        ("suspect", base.clone().noisy(0.2)),
        ("other", Llama::new(4)),
        ("suspects/a b", base.noisy(0.3)),
        ("suspects/c", Llama::new(5)),
    ] {
        model.write(&folder.join(name));
    }
    let probes: Value = serde_json::from_str(include_str!("../../assets/probes.json")).unwrap();
    let mut table = csv::Writer::from_path(folder.join("probes.csv")).unwrap();
    table.write_record(["group", "role", "text"]).unwrap();
    table.write_record(["cats", "anchor", probes["groups"][0]["anchor"].as_str().unwrap()]).unwrap();
    for role in ["preserving", "changing"] {
        items(&probes["groups"][0]["discovery"][role])
            .iter()
            .for_each(|text| table.write_record(["cats", role, text.as_str().unwrap()]).unwrap());
    }
    fs::create_dir(folder.join("word_pairs"))
        .and_then(|()| fs::write(folder.join("word_pairs/plural.txt"), "cat\tcats\ndog\tdogs\n"))
        .unwrap();
    fs::copy(fixture("spectral/treebank.conllu"), folder.join("en_ewt-ud-dev.conllu")).unwrap();
}

#[test]
#[ignore = "it needs curl and jq"]
fn the_walk_throughs_run_as_written() {
    let folder = tempfile::tempdir().unwrap();
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    furnish(folder.path());
    let server = serve(folder.path(), "serve --listen 127.0.0.1:0 --hub-cache hub --webhook-allow 127.0.0.1");
    let script = (script() + "api '/jobs?limit=1000' > all.json").replace("localhost:7878", &read("data/address"));
    let (like, mut shell) = (forebear(folder.path(), "key"), Command::new("bash"));
    let path =
        format!("{}:{}", Path::new(like.get_program()).parent().unwrap().display(), std::env::var("PATH").unwrap());
    shell
        .envs(like.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env("PATH", path)
        .env("no_proxy", "127.0.0.1");
    let output = shell.current_dir(folder.path()).args(["-euxo", "pipefail", "-c", &script]).output().unwrap();
    stop(server);
    assert!(
        output.status.success(),
        "{}\n{}",
        String::from_utf8_lossy(&output.stderr),
        String::from_utf8_lossy(&output.stdout).lines().last().unwrap_or("")
    );

    let jobs: Value = serde_json::from_str(&read("all.json")).unwrap();
    assert!(items(&jobs["items"]).len() >= 15);
    items(&jobs["items"]).iter().for_each(|job| assert_eq!(job["status"], "succeeded", "{job}"));
    assert_eq!(
        read("verdicts.csv"),
        "\"a b\",\"derived\",\"smol\",\"fine_tuned\"\n\"c\",\"no_match\",,\"unrelated\"\n"
    );
    assert!(
        read("report.html").contains("shares its weights with smol")
            && !files_under(&folder.path().join("restored/blobs")).is_empty()
    );
}
