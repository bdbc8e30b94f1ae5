//! The expected signatures are those of the worked examples in Amazon's S3 API reference.

use std::time::{Duration, UNIX_EPOCH};

use http::{Method, Request};

use super::*;
use crate::domain::Origin;

fn keys() -> AwsKeys {
    AwsKeys {
        access_key_id: "AKIAIOSFODNN7EXAMPLE".into(),
        secret_access_key: Secret::new("wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"),
        session_token: None,
        expires: None,
    }
}

fn signer(keys: &AwsKeys) -> RequestSigner<'_> {
    let time = UNIX_EPOCH + Duration::from_secs(1_369_353_600);
    RequestSigner { keys, region: "us-east-1", name: "s3", time }
}

fn request(method: &str, target: &str, headers: &[(&str, &str)]) -> Parts {
    let request = Request::builder().method(method).uri(target);
    let request = headers.iter().fold(request, |it, (name, value)| it.header(*name, *value));
    request.header("host", "examplebucket.s3.amazonaws.com").body(()).unwrap().into_parts().0
}

fn claims(head: &Parts) -> Vec<String> {
    let mut seen = Vec::new();
    claimed_keys(head, |key| seen.push(String::from_utf8_lossy(key).into_owned()));
    seen
}

#[test]
fn the_old_signature_gives_way_in_any_form() {
    let old = "AWS4-HMAC-SHA256 Credential=HELD/20130524/x/s3/aws4_request, Signature=00";
    let token = ("x-amz-security-token", "made-up");
    for mut head in [
        request("GET", "/?max-keys=2&prefix=J", &[("authorization", old), token]),
        request("GET", "/?max-keys=2&prefix=J", &[("authorization", "AWS HELD:c2ln")]),
        request("GET", "/?max-keys=2&prefix=J", &[("authorization", "Bearer HELD")]),
        request("GET", "/?max-keys=2&X-Amz-Credential=HELD%2Fx&X-Amz-Signature=0&prefix=J", &[]),
        request("GET", "/?AWSAccessKeyId=HELD&Expires=1&Signature=0&max-keys=2&prefix=J", &[]),
    ] {
        assert_eq!(claims(&head), ["HELD"]);
        assert!(signer(&keys()).sign(&mut head, Some(b"")).unwrap().is_none());
        assert_eq!(head.uri, "/?max-keys=2&prefix=J");
        let signature = "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7";
        assert!(head.headers[AUTHORIZATION].to_str().unwrap().ends_with(signature));
    }
}

#[test]
fn a_key_is_signed_and_sent_as_s3_spells_it() {
    let hash = "44ce7dd67c959e0d3524ffac1771dfbba87d2b6b4b4e99e42034a8b803f8b072";
    let headers = [(PAYLOAD_HEADER, hash), ("x-amz-storage-class", "REDUCED_REDUNDANCY")];
    let signed = |target| {
        let mut head = request("PUT", target, &headers);
        signer(&keys()).sign(&mut head, None).unwrap();
        (head.uri.to_string(), head.headers[AUTHORIZATION].clone())
    };
    for (loose, strict) in [
        ("/test$file.text", "/test%24file.text"),
        ("/day=1//c++(2).txt?uploads", "/day%3D1//c%2B%2B%282%29.txt?uploads"),
        ("/a%2fb%7E%c3%a9%20%2541", "/a/b~%C3%A9%20%2541"),
    ] {
        assert_eq!(signed(loose), (strict.to_owned(), signed(strict).1));
    }
    let mut other = request("POST", "/model/a:0%2fb/invoke", &[]);
    RequestSigner { name: "bedrock", ..signer(&keys()) }.sign(&mut other, Some(b"")).unwrap();
    assert_eq!(other.uri, "/model/a:0%2fb/invoke");
}

#[test]
fn the_trace_id_that_load_balancers_rewrite_is_not_signed() {
    let mut head = request("GET", "/", &[("x-amzn-trace-id", "Root=1"), ("x-amzn-other", "1")]);
    signer(&keys()).sign(&mut head, None).unwrap();
    let signed = "SignedHeaders=host;x-amz-content-sha256;x-amz-date;x-amzn-other,";
    assert!(head.headers[AUTHORIZATION].to_str().unwrap().contains(signed));
}

fn chunked(signatures: [&str; 3], end: &str) -> Vec<u8> {
    let [first, second, last] = signatures.map(|it| format!("chunk-signature={it:0>64}\r\n"));
    let (big, small) = ("a".repeat(0x10000), "a".repeat(0x400));
    format!("10000;{first}{big}\r\n400;{second}{small}\r\n0;{last}{end}\r\n").into_bytes()
}

fn signed_again(seed: &str, body: &[u8], step: usize) -> Result<Vec<u8>, Refusal> {
    let mut chunks = ChunkSigner::new(signer(&keys()), seed.into());
    let mut out = Vec::new();
    for chunk in body.chunks(step) {
        out.extend(chunks.push(chunk, false)?);
    }
    out.extend(chunks.push(b"", true)?);
    Ok(out)
}

#[test]
fn chunks_are_signed_again_however_they_are_cut() {
    let seed = "4f232c4386841ef735655705268965c44a0e4690baa4adea153f7db9fa80a0a9";
    let signatures = [
        "ad80c730a21e5b8d04586a2213dd63b9a0e99e0e2307b0ade35a65485a288648",
        "0055627c9e194cb4542bae2aa5492e3c1575bbb81b612b7d234b86a503ef5497",
        "b6c6ea8a5354eaf15b3cb7646744f4275b71ea724fed81ceb9323e279d449df9",
    ];
    for step in [1, 83, 1 << 20] {
        let signed = signed_again(seed, &chunked(["0"; 3], ""), step).unwrap();
        assert!(signed == chunked(signatures, ""));
    }
}

#[test]
fn trailers_are_signed_again() {
    let end = |it: &str| {
        format!("x-amz-checksum-crc32c:sOO8/Q==\r\nx-amz-trailer-signature:{it:0>64}\r\n")
    };
    let seed = "106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e";
    let signed = signed_again(seed, &chunked(["0"; 3], &end("0")), 999).unwrap();
    let last = end("d81f82fc3505edab99d459891051a732e8730629a2e4a59689829ca17fe2e435") + "\r\n";
    assert!(signed.ends_with(last.as_bytes()));
}

#[test]
fn a_broken_upload_is_refused() {
    let whole = chunked(["0"; 3], "");
    let huge = format!("ffffffff;chunk-signature={:064}\r\n", 0);
    for body in [&whole[..whole.len() - 90], b"0;chunk-signature=0\r\n", &[b'x'; 2000]] {
        assert_eq!(signed_again("0", body, 100).unwrap_err().code, Code::BadRequest);
    }
    assert_eq!(signed_again("0", huge.as_bytes(), 100).unwrap_err().code, Code::TooLarge);
}

#[test]
fn a_presigned_url_is_bound_to_its_session_and_to_one_request() {
    let origin = Origin::of_url(&"https://examplebucket.s3.amazonaws.com".parse().unwrap());
    let (origin, keys) = (origin.unwrap(), keys());
    let presign = Presign {
        method: &Method::GET,
        origin: &origin,
        path: "/a b.txt",
        region: "us-east-1",
        time: signer(&keys).time,
        lifetime: Duration::from_secs(86_400),
        binding: &[1; 32],
    };
    let signature = "aeeed9bbccd4d02ee5c0109b86d86835f995330da4c265957d157751f604d404";
    assert!(presign.query(&keys, "/test.txt").unwrap().ends_with(signature));

    let url = presign.url(&keys).unwrap();
    assert!(is_bound(&origin, &request("GET", &url, &[]), &[1; 32]));
    assert!(!is_bound(&origin, &request("GET", &url, &[]), &[2; 32]));
    for changed in [
        request("PUT", &url, &[]),
        request("GET", &url.replace("a%20b", "c"), &[]),
        request("GET", &url.replace("AKIA", "EVIL"), &[]),
        request("GET", &format!("{url}&acl"), &[]),
        request("GET", &url, &[("x-amz-copy-source", "b/k")]),
    ] {
        assert!(!is_bound(&origin, &changed, &[1; 32]), "{changed:?}");
    }
}
