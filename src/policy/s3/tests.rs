use super::*;

/// The operation, if a session that owns `own/` in the bucket `files` may make the request.
fn allowed(line: &str, header: &str, body: &str) -> Option<&'static str> {
    let origin = Origin::of_url(&"https://s3.test".parse().unwrap()).unwrap();
    let (name, endpoint) = ("files".into(), origin.clone());
    let kms_keys = vec!["arn:aws:kms:r:111:key/own".into()];
    let bucket = Bucket { name, endpoint, path_style: true, prefixes: Vec::new(), kms_keys };
    let (method, target) = line.split_once(' ').unwrap();
    let (name, value) = header.split_once(": ").unwrap_or(("accept", "*/*"));
    let request = http::Request::builder().method(method).uri(target).header(name, value);
    let head = request.body(()).unwrap().into_parts().0;
    let facts = Facts::new(origin.clone(), head.method.clone(), target.parse().unwrap());
    let name = operation(&bucket, &facts).filter(|name| *name != OTHER)?;
    let access = read(&bucket, &origin, &head, body.as_bytes(), true).ok()??;
    check(&access, &["own/".into()], true).ok().map(|()| name)
}

#[test]
fn each_call_is_its_operation() {
    for (line, name) in [
        ("GET /files/own/a%20b?versionId=1&response-content-type=x", "getObject"),
        ("PUT /files/own/a?x-id=PutObject", "putObject"),
        ("POST /files/own/a?uploads", "putObject"),
        ("PUT /files/own/a?partNumber=1&uploadId=1", "putObject"),
        ("GET /files/own/a?uploadId=1&max-parts=9&part-number-marker=2", "putObject"),
        ("POST /files/own/a?uploadId=1", "putObject"),
        ("DELETE /files/own/a?uploadId=1", "putObject"),
        ("GET /files/own/a?partNumber=1", "getObject"),
        ("DELETE /files/own/a", "deleteObject"),
        ("GET /files?list-type=2&prefix=own%2F", "listObjects"),
        ("GET /files/?uploads&prefix=own/a", "listObjects"),
        ("GET /files?location", "headBucket"),
    ] {
        assert_eq!(allowed(line, "", ""), Some(name), "{line}");
    }
}

#[test]
fn no_spelling_leads_outside_the_prefix() {
    for line in [
        "GET /files/other/a",
        "GET /files/own",
        "GET /files2/own/a",
        "GET /files/own/../other/a",
        "GET /files/own/%252e%252e/other/a",
        "GET /files/own/..%5Cother",
        "GET /files",
        "GET /files?prefix=own",
        "GET /files?prefix=own/&prefix=",
        "GET /files?prefix=own/&location",
        "GET /files?prefix=own/&marker=;prefix=",
        "GET /",
        "PUT /files/own/a?acl",
        "PUT /files/own/a?X-Amz-Copy-Source=files/other/a",
        "DELETE /files/own/a?uploads",
        "DELETE /files/own/a?uploadId=",
        "POST /files",
    ] {
        assert_eq!(allowed(line, "", ""), None, "{line}");
    }
}

#[test]
fn headers_stay_inside_it_too() {
    let put = |header| allowed("PUT /files/own/a", header, "").is_some();
    assert!(put("x-amz-copy-source: /files/own/b%3F?versionId=1") && put("x-amz-acl: private"));
    for header in [
        "x-amz-copy-source: files/other/b",
        "x-amz-copy-source: files2/own/b",
        "x-amz-copy-source: files/own/b?/../../other/b",
        "x_amz_copy_source: files/other/b",
        "x-goog-copy-source: files/other/b",
        "x-amz-acl: public-read",
        "x-amz-grant-read: id=other",
        "x-amz-meta-snowball-auto-extract: true",
    ] {
        assert!(!put(header), "{header}");
    }
    let copy = Access { keys: Vec::new(), copies: true };
    assert!(check(&copy, &[], false).is_err());
}

#[test]
fn every_key_of_a_bulk_delete_is_checked() {
    let delete = |more: &str| {
        let own = "<Object><Key>own/a&amp;b</Key></Object>";
        let body = format!("<?xml version=\"1.0\"?>\n<Delete xmlns=\"x\">{own}{more}</Delete>");
        allowed("POST /files?delete", "", &body).is_some()
    };
    assert!(delete("<Quiet>true</Quiet>"));
    for more in [
        "<Object><Key>other/a</Key></Object>",
        "<Object><Key>own/&#46;&#x2e;/other</Key></Object>",
        "<Object><Key>own/<![CDATA[../other]]></Key></Object>",
        "<Object><Key >other/a</Key></Object>",
        "<Object><s3:Key>other/a</s3:Key></Object>",
        "<Object><Key>own/&dots;</Key></Object>",
    ] {
        assert!(!delete(more), "{more}");
    }
}

#[test]
fn the_right_to_upload_reads_no_part() {
    for query in ["uploadId=1&partNumber=1", "part&uploadId=1&partNumber=1", "uploads&uploadId=1"] {
        assert_eq!(allowed(&format!("GET /files/own/a?{query}"), "", ""), None, "{query}");
    }
}

#[test]
fn a_bulk_delete_is_read_only_as_the_server_will_read_it() {
    let list = "<Delete><Object><Key>own/a</Key></Object></Delete>";
    let delete = |header| allowed("POST /files?delete", header, list).is_some();
    assert!(delete("x-amz-content-sha256: UNSIGNED-PAYLOAD"));
    assert!(!delete("x-amz-content-sha256: STREAMING-UNSIGNED-PAYLOAD-TRAILER"));
    assert!(!delete("content-encoding: gzip"));
    assert!(allowed("PUT /files/own/a", "content-encoding: br", "").is_some());
}

#[test]
fn no_upload_names_an_outsiders_kms_key() {
    for (key, is_allowed) in [
        ("1234abcd-12ab-34cd-56ef-1234567890ab", true),
        ("alias/files", true),
        ("arn:aws:kms:r:111:key/own", true),
        ("arn:aws:kms:r:999:key/own", false),
        ("arn:aws:kms:r:999:alias/files", false),
        ("arn%3Aaws%3Akms%3Ar%3A999%3Akey/x", false),
    ] {
        for name in [KMS_KEY.to_owned(), KMS_KEY.replace('-', "_")] {
            for line in ["PUT /files/own/a", "POST /files/own/a?uploads"] {
                let found = allowed(line, &format!("{name}: {key}"), "");
                assert_eq!(found.is_some(), is_allowed, "{line} {key}");
            }
        }
    }
    assert_eq!(allowed(&format!("PUT /files/own/a?{KMS_KEY}=arn:x"), "", ""), None);
}
