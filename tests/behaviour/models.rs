//! Registered models: identity is content.

use serde_json::json;

use crate::support::{Llama, Service, items};

#[tokio::test]
async fn a_reference_stands_without_its_files_and_its_results_without_it() {
    let service = Service::start().await;
    let model = service.register("parent", &Llama::new(1)).await;
    assert_eq!((&model["family"], &model["layers"], &model["reference"]), (&json!("llama"), &json!(4), &json!(true)));
    for key in ["id", "name", "digest"] {
        assert_eq!(service.get(&format!("/models/{}", model[key].as_str().unwrap())).await.json, model);
    }
    std::fs::remove_dir_all(service.path("parent")).unwrap();
    let service = service.restart(|_| {}).await;
    let job = service
        .run("/attributions", json!({"suspect": service.add("child", &Llama::new(1).noisy(0.1)), "depth": "quick"}))
        .await;
    assert_eq!(job.result()["parent"], "parent");

    assert_eq!(service.delete("/models/parent").await.status, 204);
    assert_eq!(service.blobs(), 0);
    service.get("/models/parent").await.assert_problem("model_not_found", "parent");
    assert_eq!(service.get(&format!("/jobs/{}/result", job.id())).await.json, job.result());
    service.stop().await;
}

#[tokio::test]
async fn a_name_never_comes_to_mean_other_content() {
    let service = Service::start().await;
    let first = service.register("base", &Llama::new(1)).await;
    let again = service.run("/models", json!({"source": "file:base", "name": "base"})).await.result();
    assert_eq!(again, first);
    service.run("/models", json!({"source": "file:base", "name": "alias", "reference": true})).await.result();
    let result = service.run("/attributions", json!({"suspect": "alias", "depth": "quick"})).await.result();
    assert_eq!(items(&result["candidates"]).len(), 1);

    // The same path and the same size, with other weights.
    service.add("base", &Llama::new(2));
    service.run("/discoveries", json!({"model": "base"})).await.assert_problem("model_changed", "changed");
    service.run("/models", json!({"source": "file:base", "name": "base"})).await.assert_problem("name_taken", "base");
    let result = service.run("/attributions", json!({"suspect": "file:base", "depth": "quick"})).await.result();
    assert_eq!(result["verdict"], "no_match");
    service.stop().await;
}

#[tokio::test]
async fn a_suspect_is_what_is_there_now_even_if_a_reference_is_named_after_the_same_place() {
    let service = Service::start().await;
    let place = service.add("place", &Llama::new(1));
    service.run("/models", json!({"source": place, "reference": true, "depth": "quick"})).await.result();
    service.run("/models", json!({"source": service.add("copy", &Llama::new(1))})).await.result();
    service.add("place", &Llama::new(2));
    let result = service.run("/attributions", json!({"suspect": place})).await.result();
    assert_eq!((&result["verdict"], &result["candidates"][0]["model"]), (&json!("no_match"), &json!(place)));
    assert!(result["candidates"][0]["signature"].is_object());
    service.stop().await;
}
