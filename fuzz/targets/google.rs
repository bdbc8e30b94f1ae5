//! Google's credentials files.

#![no_main]

use postern::credential::google::{Author, GoogleCredentials, GoogleGrant};
use postern::domain::{Origin, Secret};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = Secret::new(String::from_utf8_lossy(bytes));
    for author in [Author::Operator, Author::User, Author::Sandbox] {
        let Ok(GoogleCredentials { grant, impersonation }) =
            GoogleCredentials::parse(&text, author)
        else {
            continue;
        };
        let token_url = match grant {
            GoogleGrant::AccessToken(_) => None,
            GoogleGrant::ServiceAccount { token_url, .. } | GoogleGrant::User { token_url, .. } => {
                Some(token_url)
            }
            GoogleGrant::External { token_url, .. } => {
                assert_eq!(author, Author::Operator);
                Some(token_url)
            }
        };
        for url in token_url.into_iter().chain(impersonation.map(|it| it.url)) {
            assert!(Origin::of_url(&url).unwrap().is_confidential());
            let host = url.host().unwrap().trim_end_matches('.').to_ascii_lowercase();
            let is_googles = !host.is_ascii()
                || host == "accounts.google.com"
                || host.ends_with(".googleapis.com") && !host.ends_with(".storage.googleapis.com");
            assert!(author == Author::Operator || is_googles, "{url}");
        }
    }
});
