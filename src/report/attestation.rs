//! A result as an in-toto statement, signed in a DSSE envelope.

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE},
};
use ed25519_dalek::{
    Signature, Signer as _, SigningKey, VerifyingKey,
    pkcs8::{DecodePublicKey, EncodePublicKey, spki::der::pem::LineEnding},
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::domain::{Code, Digest, Error, Result, ensure};

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Envelope {
    pub payload_type: String,
    /// The statement, in base 64.
    pub payload: String,
    pub signatures: Vec<EnvelopeSignature>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct EnvelopeSignature {
    /// The SHA-256 of the public key's DER form.
    #[serde(default)]
    pub keyid: String,
    /// Ed25519, in base 64.
    pub sig: String,
}

/// What is signed: DSSE's pre-authentication encoding.
fn signed_bytes(payload_type: &str, payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {payload_type} {} ", payload_type.len(), payload.len()).as_bytes(), payload].concat()
}

/// The statement about a job. `job` has its `kind` and its `result`.
///
/// An attribution's subjects are the suspect and each of its files, so that `sha256sum` ties it to
/// a folder. Those of any other job are the models that it read.
pub fn statement(job: Value) -> Value {
    let subject = |name: &Value, digest: &Value| {
        Some(json!({"name": name, "digest": {"sha256": digest.as_str()?.strip_prefix("sha256:")?}}))
    };
    let (kind, result) = (job["kind"].as_str().unwrap_or("job"), &job["result"]);
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let models = match (kind, list(&result["reproduce"]["models"])) {
        ("attribution", _) if result["suspect"].is_object() => vec![result["suspect"].clone()],
        ("attribution", models) => models.into_iter().take(1).collect(),
        ("model", _) => vec![json!({"model": result["name"], "digest": result["digest"], "files": result["files"]})],
        (_, models) => models,
    };
    let subjects = models.iter().flat_map(|model| {
        let files = list(&model["files"]).into_iter().filter_map(|file| subject(&file["name"], &file["sha256"]));
        subject(&model["model"], &model["digest"]).into_iter().chain(files)
    });
    let (subjects, predicate_type) = (subjects.collect_vec(), format!("urn:forebear:predicate:{kind}:v1"));
    json!({"_type": STATEMENT_TYPE, "subject": subjects, "predicateType": predicate_type, "predicate": job})
}

/// A project's signing key.
pub struct Signer(SigningKey);

impl Signer {
    pub fn new(secret: [u8; 32]) -> Self {
        Self(SigningKey::from_bytes(&secret))
    }

    pub fn public_pem(&self) -> Result<String> {
        self.0.verifying_key().to_public_key_pem(LineEnding::LF).map_err(Error::internal)
    }

    pub fn sign(&self, statement: &Value) -> Result<Envelope> {
        let (payload, public) =
            (serde_json::to_vec(statement)?, self.0.verifying_key().to_public_key_der().map_err(Error::internal)?);
        let sig = BASE64_STANDARD.encode(self.0.sign(&signed_bytes(PAYLOAD_TYPE, &payload)).to_bytes());
        let signatures = vec![EnvelopeSignature { keyid: Digest::of(public.as_bytes()).hex(), sig }];
        Ok(Envelope { payload_type: PAYLOAD_TYPE.into(), payload: BASE64_STANDARD.encode(payload), signatures })
    }
}

impl Envelope {
    /// The statement, if the holder of this key signed exactly it.
    pub fn verify(&self, public_pem: &str) -> Result<Value> {
        let key = VerifyingKey::from_public_key_pem(public_pem.trim()).map_err(|error| {
            Code::InvalidRequest.because(format!(
                "the public key is not an Ed25519 key in PEM form ({error}); save GET /v1/signing-key as it is"
            ))
        })?;
        // DSSE allows either alphabet.
        let decode =
            |text: &str| BASE64_STANDARD.decode(text).or_else(|_| BASE64_URL_SAFE.decode(text)).unwrap_or_default();
        let payload = decode(&self.payload);
        let signed = signed_bytes(&self.payload_type, &payload);
        let mut signatures =
            self.signatures.iter().filter_map(|signature| Signature::from_slice(&decode(&signature.sig)).ok());
        ensure!(
            signatures.any(|signature| key.verify_strict(&signed, &signature).is_ok()),
            BadSignature,
            "the signature does not hold: the attestation was changed, or another key signed it"
        );
        let statement: Value = serde_json::from_slice(&payload).unwrap_or_default();
        ensure!(
            self.payload_type == PAYLOAD_TYPE && statement["_type"] == STATEMENT_TYPE,
            BadSignature,
            "the signature holds, but what it signs is not an in-toto statement"
        );
        Ok(statement)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signed_bytes_are_those_of_the_dsse_specification() {
        assert_eq!(
            signed_bytes("http://example.com/HelloWorld", b"hello world"),
            b"DSSEv1 29 http://example.com/HelloWorld 11 hello world"
        );
    }
}
