//! Checkpoints as trainers and converters leave them give the clean checkpoint's result, or name what is broken.

use std::{fs, os::unix::fs::symlink, path::Path};

use forebear::engine::Compute;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{
    Answer, Service, Tensors, assert_gives, copy_fixture, edit_config, edit_json, edit_tensors, expected, fixture,
    open, outputs, tar,
};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn tensors(folder: &Path, edit: impl FnOnce(&mut Tensors)) {
    edit_tensors(&folder.join("model.safetensors"), edit);
}

fn bytes(file: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut all = fs::read(file).unwrap();
    edit(&mut all);
    fs::write(file, all).unwrap();
}

fn prefixed(folder: &Path, prefix: &str) {
    tensors(folder, |all| {
        *all =
            std::mem::take(all).into_iter().map(|(name, tensor)| (name.replacen("model.", prefix, 1), tensor)).collect()
    });
}

fn copy_tensor(folder: &Path, from: &str, to: &str) {
    tensors(folder, |all| drop(all.insert(to.into(), all[from].clone())));
}

/// Multiplies bf16 values by 2 to this power.
fn shift_exponents(data: &mut [u8], power: i16) {
    data.as_chunks_mut().0.iter_mut().for_each(|bits| *bits = (i16::from_le_bytes(*bits) + (power << 7)).to_le_bytes());
}

fn shard(folder: &Path) {
    for part in 0..2 {
        let file = folder.join(format!("model-0000{}-of-00002.safetensors", part + 1));
        fs::copy(folder.join("model.safetensors"), &file).unwrap();
        edit_tensors(&file, |all| all.retain(|name, _| name.len() % 2 == part));
    }
    fs::remove_file(folder.join("model.safetensors")).unwrap();
}

fn stale_index(folder: &Path) {
    let map = json!({"weight_map": {EMBEDDING: "model-00001-of-00005.safetensors"}});
    fs::write(folder.join("model.safetensors.index.json"), map.to_string()).unwrap();
}

type Change = fn(&Path);

const HARMLESS: &[(&str, Change)] = &[
    ("a wrapper's prefix", |f| prefixed(f, "_orig_mod.module.model.")),
    ("no prefix", |f| prefixed(f, "")),
    ("stray buffers, and a rotary table in low precision", |f| {
        tensors(f, |all| {
            all.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), (Dtype::BF16, vec![4], vec![0x3f; 8]));
            all.insert(
                "model.layers.0.self_attn.masked_bias".into(),
                (Dtype::F32, vec![], f32::NEG_INFINITY.to_le_bytes().into()),
            );
            all.insert("model.layers.1.self_attn.bias".into(), (Dtype::BOOL, vec![1, 1, 2, 2], vec![1; 4]));
            all.insert("v_head.summary.weight".into(), (Dtype::F32, vec![1, 32], vec![0; 128]));
        })
    }),
    ("trainer files", |f| {
        let names = [
            "optimizer.pt",
            "optimizer.safetensors",
            "scheduler.pt",
            "training_args.bin",
            "rng_state_0.pth",
            "trainer_state.json",
            "._model.safetensors",
        ];
        names.iter().for_each(|name| fs::write(f.join(name), "litter").unwrap())
    }),
    ("trainer files beside a pickle", |f| {
        fs::remove_file(f.join("model.safetensors")).unwrap();
        fs::copy(fixture("formats/bin/pytorch_model.bin"), f.join("final.PT")).unwrap();
        ["optimizer.bin", "training_args.bin"].iter().for_each(|name| fs::write(f.join(name), "litter").unwrap())
    }),
    ("a tied head stored twice", |f| copy_tensor(f, EMBEDDING, HEAD)),
    ("a tied head stored instead of the embedding", |f| {
        copy_tensor(f, EMBEDDING, HEAD);
        tensors(f, |all| drop(all.remove(EMBEDDING)))
    }),
    ("a stale index beside one file", stale_index),
    ("a stale index beside new shards", |f| {
        shard(f);
        stale_index(f)
    }),
    ("shards with no index", shard),
    ("an older pickle beside the safetensors", |f| fs::write(f.join("pytorch_model.bin"), "stale").unwrap()),
    ("data that is not aligned", |f| {
        bytes(&f.join("model.safetensors"), |all| {
            let length = u64::from_le_bytes(*all.first_chunk().unwrap());
            all.insert(8 + length as usize, b' ');
            all[..8].copy_from_slice(&(length + 1).to_le_bytes())
        })
    }),
    ("a vocabulary padded past the tokenizer's", |f| {
        tensors(f, |all| {
            let (_, shape, data) = all.get_mut(EMBEDDING).unwrap();
            shape[0] += 64;
            data.extend([0; 64 * 32 * 2])
        })
    }),
    ("a vocabulary resized without the config", |f| edit_config(f, "vocab_size", 500.into())),
    ("a null head_dim", |f| edit_config(f, "head_dim", Value::Null)),
    ("a list of EOS ids", |f| edit_config(f, "eos_token_id", json!([2, 3]))),
    ("a config with a BOM, CRLF and Infinity", |f| {
        let text = fs::read_to_string(f.join("config.json")).unwrap();
        let text = text.replacen(
            '{',
            "\u{feff}{\r\n\"time_step_limit\": [-Infinity, Infinity], \"note\": \"\\\"NaN\", \"loss\": NaN,",
            1,
        );
        fs::write(f.join("config.json"), text).unwrap()
    }),
    ("activations that overflow f16", |f| {
        tensors(f, |all| {
            shift_exponents(&mut all.get_mut("model.layers.0.mlp.up_proj.weight").unwrap().2, 20);
            shift_exponents(&mut all.get_mut("model.layers.0.mlp.down_proj.weight").unwrap().2, -20)
        })
    }),
];

#[test]
fn a_checkpoint_as_people_save_it_gives_the_clean_ones_result() {
    for (what, change) in HARMLESS {
        let folder = tempfile::tempdir().unwrap();
        copy_fixture("formats/plain", folder.path());
        change(folder.path());
        assert_gives(folder.path(), Compute::cpu(), &expected("formats/plain")[0], what);
    }
}

#[test]
fn a_head_declared_tied_but_different_is_used_as_stored() {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture("families/mistral", folder.path());
    edit_config(folder.path(), "tie_word_embeddings", true.into());
    assert_gives(folder.path(), Compute::cpu(), &expected("families/mistral")[0], "the stored head");
}

const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";

const BROKEN: &[(&str, Change, &str)] = &[
    ("plain", |f| edit_config(f, "tie_word_embeddings", false.into()), "no output head"),
    ("plain", |f| edit_config(f, "head_dim", 16.into()), "config.json calls for"),
    ("plain", |f| edit_config(f, "rms_norm_eps", json!({"__float__": "NaN"})), "norm_eps"),
    ("plain", |f| copy_tensor(f, EMBEDDING, "model.layers.0.mlp.up_proj.base_layer.weight"), "not merged"),
    (
        "plain",
        |f| {
            shard(f);
            fs::remove_file(f.join("model-00001-of-00002.safetensors")).unwrap()
        },
        "only 1 of the 2 shards",
    ),
    ("bin", |f| fs::write(f.join("pytorch_model.bin"), POINTER).unwrap(), "Git LFS"),
    ("bin", |f| bytes(&f.join("pytorch_model.bin"), |all| all.truncate(50_000)), "truncated"),
    ("bin_before_zip", |f| bytes(&f.join("pytorch_model.bin"), |all| all.truncate(all.len() - 9)), "truncated"),
    ("bin_before_zip", |f| bytes(&f.join("pytorch_model.bin"), |all| all.truncate(500)), "truncated"),
    ("gguf_q8_0", |f| fs::write(f.join("model.gguf"), POINTER).unwrap(), "Git LFS"),
    ("gguf_q8_0", |f| bytes(&f.join("model.gguf"), |all| all.truncate(all.len() - 99)), "truncated in tensor"),
    ("gguf_q8_0", |f| bytes(&f.join("model.gguf"), |all| all.truncate(2000)), "truncated inside its header"),
    ("gguf_q8_0", |f| bytes(&f.join("model.gguf"), |all| all.last_chunk_mut::<68>().unwrap().fill(0xff)), "NaN"),
    ("gguf_q8_0", |f| fs::write(f.join("model-Q2_K.gguf"), "another").unwrap(), "several sets of weights"),
    ("gguf_split", |f| fs::remove_file(f.join("model-00003-of-00003.gguf")).unwrap(), "only 2 of the 3 shards"),
    ("awq", |f| tensors(f, |all| all.get_mut("model.layers.1.mlp.up_proj.scales").unwrap().2.fill(0xff)), "NaN"),
    ("awq", |f| tensors(f, |all| drop(all.remove("model.layers.1.mlp.up_proj.qzeros"))), "up_proj.qzeros is missing"),
    ("fp8_blocks", |f| tensors(f, |all| all.retain(|name, _| !name.ends_with("_inv"))), "weight_scale is missing"),
    ("fp8_blocks", |f| tensors(f, |all| all.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().2[0] = 0x7f), "NaN"),
];

#[test]
fn a_checkpoint_that_is_really_broken_names_the_cause() {
    for (name, change, cause) in BROKEN {
        let folder = tempfile::tempdir().unwrap();
        copy_fixture(&format!("formats/{name}"), folder.path());
        change(folder.path());
        let error = outputs(folder.path(), Compute::cpu()).expect_err(cause);
        assert!(error.code.to_string() != "internal" && error.detail.contains(cause), "{error} does not say {cause}");
    }
}

#[test]
fn a_prompt_has_one_bos_and_no_padding_however_the_tokenizer_was_saved() {
    let ids = |tokenizer: fn(&mut Value), add_bos: Value, text: &str| {
        let folder = tempfile::tempdir().unwrap();
        copy_fixture("llama", folder.path());
        edit_json(&folder.path().join("tokenizer.json"), tokenizer);
        edit_json(&folder.path().join("tokenizer_config.json"), |settings| settings["add_bos_token"] = add_bos);
        open(folder.path()).unwrap().tokenizer().unwrap().prompt(text).unwrap()
    };
    let (text, clean) = ("why do cats purr", ids(|_| {}, Value::Null, "why do cats purr"));
    assert_eq!((clean.len(), clean[0]), (5, 1));
    let trained: fn(&mut Value) = |json| {
        json["truncation"] = json!({"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0});
        json["padding"] =
            json!({"strategy": {"Fixed": 9}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"});
    };
    let doubled: fn(&mut Value) = |json| {
        let template = json["post_processor"]["single"].as_array_mut().unwrap();
        template.insert(0, template[0].clone());
    };
    assert_eq!(ids(trained, Value::Null, text), clean);
    assert_eq!(ids(doubled, Value::Null, text), clean);
    assert_eq!(ids(|_| {}, true.into(), "<s>why do cats purr"), clean);
    assert_eq!(ids(|json| json["post_processor"] = Value::Null, true.into(), text), clean);
    assert_eq!(ids(|json| json["post_processor"] = Value::Null, false.into(), text), clean[1..]);
}

#[tokio::test]
async fn a_hub_caches_snapshot_is_the_same_model_in_place_and_in_an_archive() {
    let service = Service::start().await;
    copy_fixture("formats/plain", &service.path("plain"));
    let repo = service.path("models--acme--plain");
    ["blobs", "refs", "snapshots/abc", ".no_exist/abc"]
        .iter()
        .for_each(|name| fs::create_dir_all(repo.join(name)).unwrap());
    fs::write(repo.join("refs/main"), "abc").unwrap();
    fs::write(repo.join(".no_exist/abc/adapter_config.json"), "").unwrap();
    for (hash, name) in ["config.json", "model.safetensors", "tokenizer.model"].iter().enumerate() {
        fs::copy(service.path("plain").join(name), repo.join(format!("blobs/{hash}"))).unwrap();
        symlink(format!("../../blobs/{hash}"), repo.join("snapshots/abc").join(name)).unwrap();
    }
    let digest = |answer: Answer| answer.result()["digest"].take();
    let clean = digest(service.run("/models", json!({"source": "file:plain"})).await);
    for source in ["file:models--acme--plain", "file:models--acme--plain/snapshots/abc"] {
        assert_eq!(digest(service.run("/models", json!({"source": source})).await), clean);
    }
    assert_eq!(digest(Answer::of(service.post("/models").body(tar(&repo, "cache"))).await), clean);
    Answer::of(service.post("/models").body(tar(&repo.join("snapshots/abc"), ".")))
        .await
        .assert_problem("bad_upload", "tar ch");
    service.stop().await;
}

#[tokio::test]
async fn a_tokenizer_with_more_ids_than_the_embedding_has_rows_stops_only_a_forward_pass() {
    let service = Service::start().await;
    ["whole", "cut"].iter().for_each(|name| copy_fixture("formats/plain", &service.path(name)));
    tensors(&service.path("cut"), |all| {
        let (_, shape, data) = all.get_mut(EMBEDDING).unwrap();
        shape[0] = 450;
        data.truncate(450 * 32 * 2)
    });
    let request = json!({"suspect": "file:cut", "against": ["file:whole"], "depth": "quick"});
    assert_eq!(service.run("/attributions", request).await.result()["verdict"], "derived");
    service.run("/discoveries", json!({"model": "file:cut"})).await.assert_problem("bad_checkpoint", "only 450 rows");
    service.stop().await;
}
