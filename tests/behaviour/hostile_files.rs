//! Files made to do harm are refused, in little memory, and the server goes on.

use std::{fs, io::Write, path::Path};

use forebear::{data_dir::DataDir, domain::Code, engine::Compute};
use proptest::{
    prelude::*,
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};
use serde_json::{Value, json};

use crate::support::{Answer, copy_fixture, edit_config, edit_json, files_under, open, outputs, serve, stop};

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

/// A `torch.save` file with this pickle and one storage of 64 bytes.
fn torch_file(pickle: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let packed = zip::write::SimpleFileOptions::default();
    archive.start_file("m/data.pkl", packed).unwrap();
    archive.write_all(pickle).unwrap();
    archive.start_file("m/data/0", packed.compression_method(zip::CompressionMethod::Stored)).unwrap();
    archive.write_all(&[0; 64]).unwrap();
    archive.finish().unwrap().into_inner()
}

/// A state dict of one tensor, 2³⁰ by 2³⁰, with these strides.
fn huge_tensor(stride: u8) -> Vec<u8> {
    let storage = [b"(", &text("storage")[..], b"ctorch\nFloatStorage\n", &text("0"), b"tQ"].concat();
    let sizes = [b"K\0J\0\0\0\x40J\0\0\0\x40\x86K", &[stride][..], b"K", &[stride], b"\x86"].concat();
    torch_file(&[b"}", &text("w")[..], b"ctorch._utils\n_rebuild_tensor_v2\n(", &storage, &sizes, b"tRs."].concat())
}

fn gguf(tensors: u64, keys: u64, rest: &[u8]) -> Vec<u8> {
    [b"GGUF\x03\0\0\0", &tensors.to_le_bytes()[..], &keys.to_le_bytes(), rest].concat()
}

fn hostile_weights(marker: &Path) -> Vec<(&'static str, Vec<u8>, &'static str)> {
    let call = [b"\x80\x02cposix\nsystem\n", &text(&format!("touch {}", marker.display()))[..], b"\x85R."].concat();
    let key = b"\x01\0\0\0\0\0\0\0k";
    // A dict that holds itself under each of its keys.
    let cycle = [b"}q\0(", &[&text("a")[..], b"h\0"].concat().repeat(2000)[..], b"u."].concat();
    vec![
        ("pytorch_model.bin", torch_file(&call), "posix.system"),
        ("pytorch_model.bin", call, "posix.system"),
        ("pytorch_model.bin", torch_file(&[&text("builtins")[..], &text("eval"), b"\x93."].concat()), "builtins.eval"),
        ("pytorch_model.bin", torch_file(b"ctorch\nload\n."), "torch.load"),
        ("pytorch_model.bin", torch_file(b"X\xff\xff\xff\xff"), "is over"),
        ("pytorch_model.bin", torch_file(&b"]".repeat(20 << 20)), "instructions"),
        ("pytorch_model.bin", torch_file(&cycle), "entries"),
        ("pytorch_model.bin", huge_tensor(0), "more values than it stores"),
        ("pytorch_model.bin", huge_tensor(1), "more values than it stores"),
        ("model.gguf", gguf(u64::MAX, 0, b""), "claims a header"),
        ("model.gguf", gguf(0, 1, &[0xff; 8]), "claims a header"),
        (
            "model.gguf",
            gguf(0, 1, &[&key[..], b"\x09\0\0\0\0\0\0\0", &(1u64 << 29).to_le_bytes()].concat()),
            "claims a header",
        ),
        (
            "model.gguf",
            gguf(0, 1, &[&key[..], b"\x09\0\0\0", &b"\x09\0\0\0\x01\0\0\0\0\0\0\0".repeat(99_999)].concat()),
            "damaged header",
        ),
        ("model.safetensors", [&(90u64 << 20).to_le_bytes()[..], b"{"].concat(), "claims a header"),
        ("model.safetensors", [&200_000u64.to_le_bytes()[..], &b"{\"a\":".repeat(40_000)].concat(), "damaged header"),
    ]
}

/// A tar.zst of a few kilobytes that holds 8 GiB of zeros.
fn bomb() -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_path("notes.txt").unwrap();
    header.set_size(8 << 30);
    header.set_cksum();
    let frame = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    [frame(header.as_bytes()), frame(&vec![0; 64 << 20]).repeat(128)].concat()
}

fn link_out(target: &str) -> Vec<u8> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_entry_type(tar::EntryType::Symlink);
    header.set_size(0);
    archive.append_link(&mut header, "model/config.json", target).unwrap();
    archive.into_inner().unwrap()
}

#[tokio::test]
async fn hostile_files_are_refused_in_little_memory_and_the_server_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let (models, marker) = (folder.path().join("models"), folder.path().join("marker"));
    copy_fixture("formats/plain", &models.join("plain"));
    copy_fixture("formats/plain", &folder.path().join("outside"));
    let server = serve(folder.path(), "serve --listen 127.0.0.1:0 --model-root models");
    let data = DataDir::create(&folder.path().join("data")).unwrap();
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let post = || {
        http.post(format!("http://{}/v1/models", data.address().unwrap()))
            .bearer_auth(data.key().unwrap())
            .header("prefer", "wait=120")
    };
    let refused = async |request: reqwest::RequestBuilder, cause: &str| {
        let answer = Answer::of(request).await.json;
        let problem = if answer["error"].is_null() { &answer } else { &answer["error"] };
        assert!(
            problem["code"] != "internal" && problem["detail"].as_str().is_some_and(|detail| detail.contains(cause)),
            "{answer} does not say {cause}"
        );
    };
    let prepared = |name: &str, change: &dyn Fn(&Path)| {
        copy_fixture("formats/plain", &models.join(name));
        change(&models.join(name));
        post().json(&json!({"source": format!("file:{name}")}))
    };
    let unweighted = |folder: &Path| fs::remove_file(folder.join("model.safetensors")).unwrap();

    for (index, (name, bytes, cause)) in hostile_weights(&marker).into_iter().enumerate() {
        let replace = |folder: &Path| {
            unweighted(folder);
            fs::write(folder.join(name), &bytes).unwrap()
        };
        refused(prepared(&index.to_string(), &replace), cause).await;
    }
    assert!(!marker.exists());
    let index_out = |folder: &Path| {
        unweighted(folder);
        fs::write(folder.join("a.bin"), "").unwrap();
        fs::write(folder.join("pytorch_model.bin.index.json"), r#"{"weight_map": {"a": "../../outside/a.bin"}}"#)
            .unwrap()
    };
    refused(prepared("index", &index_out), "not a file of weights beside it").await;
    let link_to_outside = |model: &Path| {
        unweighted(model);
        std::os::unix::fs::symlink("../../outside/model.safetensors", model.join("model.safetensors")).unwrap()
    };
    refused(prepared("link", &link_to_outside), "outside the model roots").await;
    let base_outside = |model: &Path| {
        unweighted(model);
        copy_fixture("formats/lora", model);
        edit_json(&model.join("adapter_config.json"), |config| {
            config["base_model_name_or_path"] = json!(folder.path().join("outside"))
        })
    };
    refused(prepared("adapter", &base_outside), "no registered name, folder under the model roots").await;
    refused(
        prepared("nested", &|folder| fs::write(folder.join("config.json"), "[".repeat(1 << 20)).unwrap()),
        "not valid JSON",
    )
    .await;
    let many_experts = |folder: &Path| {
        [("model_type", json!("mixtral")), ("num_local_experts", json!(1u64 << 40))]
            .into_iter()
            .for_each(|(key, value)| edit_config(folder, key, value))
    };
    refused(prepared("experts", &many_experts), "the limit").await;
    refused(post().body(bomb()), "expands").await;
    for target in ["../../outside/config.json", "/outside/config.json"] {
        refused(post().body(link_out(target)), "leaves the archive").await;
    }

    Answer::of(post().json(&json!({"source": "file:plain", "reference": true}))).await.result();
    let status = fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
    let peak_kib: u64 = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    stop(server);
    assert!(peak_kib < 512 << 10, "{peak_kib} KiB");
}

/// Seeded, so that a failure repeats. `PROPTEST_CASES` asks for a longer run.
fn fuzz<S: Strategy>(strategy: S, test: impl Fn(S::Value)) {
    let config = Config { failure_persistence: None, max_shrink_iters: 50, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    runner
        .run(&strategy, |value| {
            test(value);
            Ok(())
        })
        .unwrap();
}

/// Reading gives an answer or an error of the checkpoint's own. It never panics.
fn read_all(folder: &Path) {
    let tokens = open(folder).and_then(|checkpoint| {
        checkpoint.outline();
        checkpoint.vocabulary()?;
        checkpoint.tokenizer()?.prompt("Why do cats purr?")
    });
    let has_every_id = open(folder).is_ok_and(|checkpoint| checkpoint.outline().vocabulary >= 500);
    let ran = if has_every_id { outputs(folder, Compute::cpu()).err() } else { None };
    for error in [tokens.err(), ran].into_iter().flatten() {
        assert_ne!(error.code, Code::Internal, "{error}");
    }
}

#[test]
fn no_damage_to_a_header_or_a_tokenizer_causes_a_panic() {
    let tiktoken = fs::read(crate::support::fixture("tokenizers/tiktoken/tokenizer.model")).unwrap();
    // Each file, and the bytes of it that the parser reads.
    for (name, file, header) in [
        ("bin", "pytorch_model.bin", 0..3000usize),
        ("bin_views", "pytorch_model.bin", 0..3000),
        ("bin_before_zip", "pytorch_model.bin", 0..3000),
        ("gguf_q3_k_s", "model.gguf", 0..1000),
        ("gguf_iq4_xs", "model.gguf", 10_000..13_000),
        ("plain", "tokenizer.model", 0..8000),
        ("awq", "tokenizer.model", 0..4000),
    ] {
        let folder = tempfile::tempdir().unwrap();
        copy_fixture(&format!("formats/{name}"), folder.path());
        let clean = if name == "awq" { tiktoken.clone() } else { fs::read(folder.path().join(file)).unwrap() };
        let byte = prop_oneof![any::<u8>(), 0..4u8, Just(0xff)];
        fuzz(prop::collection::vec((header, byte), 1..4), |changes| {
            let mut damaged = clean.clone();
            changes.into_iter().for_each(|(at, byte)| damaged[at % clean.len()] = byte);
            fs::write(folder.path().join(file), damaged).unwrap();
            read_all(folder.path());
        });
    }
}

fn numbers_in(json: &mut Value) -> Vec<&mut Value> {
    match json {
        Value::Array(items) => items.iter_mut().flat_map(numbers_in).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(numbers_in).collect(),
        Value::String(_) => Vec::new(),
        other => vec![other],
    }
}

#[test]
fn no_number_in_a_config_and_no_shape_of_a_tensor_causes_a_panic() {
    let all = ["families", "formats"]
        .map(|kind| crate::support::fixtures(kind).into_iter().map(move |(name, _)| format!("{kind}/{name}")));
    let names: Vec<_> =
        all.into_iter().flatten().filter(|name| !name.contains("gguf") && !name.contains("bin")).collect();
    let odd = [0, 1, 2, 3, 7, 64, -1, 1 << 31, i64::MAX].map(Value::from).into_iter().chain([
        json!(0.5),
        json!(1e300),
        json!(true),
        Value::Null,
    ]);
    let cases = (prop::sample::select(names), any::<[usize; 2]>(), prop::sample::select(odd.collect::<Vec<_>>()));
    for reshape in [false, true] {
        fuzz(cases.clone(), |(name, [which, how], value)| {
            let folder = tempfile::tempdir().unwrap();
            ["formats/plain", &name].iter().for_each(|name| copy_fixture(name, folder.path()));
            if name.contains("lora") {
                edit_json(&folder.path().join("adapter_config.json"), |config| {
                    config["base_model_name_or_path"] = ".".into()
                });
            }
            let ending = if reshape { "model.safetensors" } else { "config.json" };
            let file = files_under(folder.path())
                .into_iter()
                .filter(|file| file.to_str().unwrap().ends_with(ending))
                .min()
                .unwrap();
            if reshape {
                crate::support::edit_tensors(&file, |tensors| {
                    let at = which % tensors.len();
                    let (_, shape, data) = tensors.values_mut().nth(at).unwrap();
                    let count: usize = shape.iter().product();
                    let unit = data.len() / count;
                    let shapes = [
                        vec![count],
                        vec![1, count],
                        vec![1, 1, count],
                        shape.iter().rev().copied().collect(),
                        vec![],
                        vec![0, 4],
                        vec![1, 1],
                    ];
                    *shape = shapes[how % shapes.len()].clone();
                    data.truncate(unit * shape.iter().product::<usize>());
                });
            } else {
                edit_json(&file, |json| {
                    let mut numbers = numbers_in(json);
                    let at = which % numbers.len();
                    *numbers[at] = value;
                });
            }
            read_all(folder.path());
        });
    }
}
