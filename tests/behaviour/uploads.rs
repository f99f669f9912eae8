//! Checkpoints sent in the request.

use std::{io::Write, path::Path};

use reqwest::multipart::Form;
use serde_json::json;

use crate::support::{Answer, Llama, Service, files_under, tar};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zip(folder: &Path) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for file in files_under(folder) {
        archive
            .start_file(file.strip_prefix(folder).unwrap().to_str().unwrap(), zip::write::SimpleFileOptions::default())
            .unwrap();
        archive.write_all(&std::fs::read(file).unwrap()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

async fn form(folder: &Path) -> Form {
    let mut form = Form::new();
    for file in files_under(folder).into_iter().filter(|file| file.parent() == Some(folder)) {
        form = form.file("file", file).await.unwrap();
    }
    form
}

/// One entry, with a name that the tar library would refuse to write.
fn raw_tar(name: &str, kind: tar::EntryType, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    [header.as_bytes().to_vec(), vec![0; size as usize + 1024]].concat()
}

#[tokio::test]
async fn every_packing_of_a_folder_has_its_digest_and_its_verdict() {
    let service = Service::start().await;
    service.register("parent", &Llama::new(1)).await;
    let folder = service.path("suspect");
    Llama::new(1).noisy(0.1).write_shards(&folder, 3);
    for litter in ["README.md", "._config.json", "optimizer.pt"] {
        std::fs::write(folder.join(litter), "litter").unwrap();
    }
    std::fs::create_dir(folder.join("__MACOSX")).unwrap();
    std::fs::write(folder.join("__MACOSX/config.json"), "litter").unwrap();
    let in_place = service.run("/attributions", json!({"suspect": "file:suspect", "depth": "quick"})).await.result();
    let (plain, route) = (tar(&folder, "a/suspect"), "/attributions?depth=quick&against=parent&against=parent");
    let nested = Form::new().part("file", reqwest::multipart::Part::bytes(gzip(&plain)).file_name("suspect.tar.gz"));
    let bodies = [tar(&folder, "."), gzip(&plain), zstd::encode_all(plain.as_slice(), 1).unwrap(), zip(&folder), plain];
    let forms = [
        service.post("/attributions").multipart(form(&folder).await.text("depth", "quick")),
        service.post(route).multipart(nested),
    ];
    for request in bodies.map(|body| service.post(route).body(body)).into_iter().chain(forms) {
        let result = Answer::of(request).await.result();
        assert_eq!(result["reproduce"]["models"][0]["digest"], in_place["reproduce"]["models"][0]["digest"]);
        assert_eq!((&result["parent"], &result["candidates"]), (&json!("parent"), &in_place["candidates"]));
    }
    service.stop().await;
}

#[tokio::test]
async fn a_refused_upload_names_the_cause_and_leaves_nothing() {
    let service = Service::with(json!({"max_upload_mib": 2})).await;
    let folder = service.path("suspect");
    Llama::new(1).write(&folder);
    Llama::new(1).write(&service.path("pair/a"));
    Llama::new(2).write(&service.path("pair/b"));
    let (whole, packed) = (tar(&folder, "suspect"), gzip(&tar(&folder, "suspect")));
    for (route, body, code, cause) in [
        ("/attributions", whole.clone(), "empty_library", "reference"),
        ("/attributions?dept=quick", whole.clone(), "invalid_request", "dept"),
        ("/models", whole[..whole.len() / 2].to_vec(), "bad_upload", "truncated"),
        ("/models", packed[..packed.len() - 4].to_vec(), "bad_upload", "cut short"),
        ("/models", tar(&service.path("pair"), "."), "bad_upload", "several models"),
        ("/models", raw_tar("../config.json", tar::EntryType::Regular, 2), "bad_upload", "leaves its folder"),
        ("/models", raw_tar("model.safetensors", tar::EntryType::Symlink, 0), "bad_upload", "link"),
        ("/models", gzip(&raw_tar("././@LongLink", tar::EntryType::GNULongName, 8 << 20)), "bad_upload", "header"),
        ("/models", gzip(&raw_tar("model.safetensors", tar::EntryType::Regular, 8 << 20)), "too_large", "limit"),
        ("/models", std::fs::read(folder.join("model.safetensors")).unwrap(), "missing_file", "whole folder"),
    ] {
        Answer::of(service.post(route).body(body)).await.assert_problem(code, cause);
    }
    let twice = form(&folder).await.file("file", folder.join("config.json")).await.unwrap();
    Answer::of(service.post("/models").multipart(twice))
        .await
        .assert_problem("bad_upload", "two files named config.json");
    Answer::of(service.post("/models").multipart(form(&folder).await.text("colour", "red")))
        .await
        .assert_problem("invalid_request", "colour");
    assert_eq!((service.blobs(), &service.get("/uploads").await.json["items"]), (0, &json!([])));
    service.stop().await;
}

#[tokio::test]
async fn an_upload_repeated_under_one_key_is_one_job_and_is_stored_once() {
    let service = Service::start().await;
    Llama::new(1).write(&service.path("model"));
    let send = || {
        Answer::of(
            service.post("/models?name=sent").header("idempotency-key", "once").body(tar(&service.path("model"), ".")),
        )
    };
    assert_eq!(send().await.id(), send().await.id());
    assert_eq!(service.blobs(), 3);

    let upload = format!("/uploads/{}", service.get("/uploads").await.json["items"][0]["id"].as_str().unwrap());
    service.delete(&upload).await.assert_problem("in_use", "sent");
    assert_eq!(service.delete("/models/sent").await.status, 204);
    assert_eq!((service.blobs(), service.get(&upload).await.status), (0, 404));
    service.stop().await;
}

#[tokio::test]
async fn deleting_a_model_and_clearing_up_after_a_crash_spare_other_uploads() {
    let service = Service::start().await;
    service.register("parent", &Llama::new(1)).await;
    let job = Answer::of(service.post("/attributions?depth=quick").body(tar(&service.path("parent"), "."))).await;
    assert_eq!(service.delete("/models/parent").await.status, 204);
    service.sql("INSERT INTO blobs (key, project_id, draft, delete_at) SELECT 'cut-short', project_id, gen_random_uuid(), now() + interval '1 hour' FROM projects").await;
    let cut_short = service.folder.path().join("data/blobs/cut-short#1");
    std::fs::write(&cut_short, "half").unwrap();

    let service = service.restart(|_| {}).await;
    assert!(!cut_short.exists());
    let request = json!({"suspect": job.json["request"]["suspect"], "against": ["file:parent"], "depth": "quick"});
    assert_eq!(service.run("/attributions", request).await.result()["relation"], "identical");
    service.stop().await;
}

#[tokio::test]
async fn a_form_that_arrives_in_one_piece_is_read() {
    let service = Service::start().await;
    let form = "--x\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.txt\"\r\n\r\nOne text.\r\n--x--\r\n";
    let request = service.post("/corpora").header("content-type", "multipart/form-data; boundary=x").body(form);
    assert_eq!(Answer::of(request).await.status, 201);
    service.stop().await;
}
