//! Logins to a database.

use super::*;
use crate::postgres::{Rig, SERVICE, assert_has, current_user, error_of, log_in};

#[test]
fn a_login_waits_for_a_person_and_once_is_one_connection() {
    in_world(async |world| {
        let rig =
            Rig::start(world, &profile(&["ask.services = ['db']\n", LONG_WAIT, SERVICE])).await;
        let (postern, client) = (&rig.postern, rig.sandbox.client(Way::Transparent));
        assert_has(&error_of(log_in(&client, "agent", "wrong").await), "does not hold");
        assert_eq!(postern.pending().await, [Value::Null; 0]);
        tokio::select! {
            _ = rig.log_in() => panic!("it was not held"),
            () = postern.until_held(1) => {}
        }
        postern.until_held(0).await;
        assert_eq!(
            postern.answer("once").await["summary"],
            r#"db.login: a login at db.test:5432 as "agent" in the database "app""#
        );
        assert!(world.dns.queries().is_empty());
        let first = rig.log_in().await.unwrap();

        let (second, _) = tokio::join!(rig.log_in(), postern.answer("session"));
        for connection in [first, second.unwrap(), rig.log_in().await.unwrap()] {
            assert_eq!(current_user(&connection).await, "agent");
        }

        let other = postern.session(json!({ "profile": "default" })).await;
        let client = postern.client(Way::Connect).session(&other);
        let login = log_in(&client, "agent", other.placeholder("db"));
        assert_has(
            &error_of(tokio::join!(login, postern.answer("deny")).0),
            "a person has denied it",
        );
    });
}
