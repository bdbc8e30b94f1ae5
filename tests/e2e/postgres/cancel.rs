//! Cancel requests, which come on a connection of their own.

use super::*;

#[test]
fn a_query_is_cancelled_through_any_node_and_only_by_its_own_session() {
    in_world(async |world| {
        let _database = database(world).await;
        let [one, other] = world.fleet(&[HOLDS, SERVICE, Database::FLEET].concat()).await;
        let (near, far) = (world.sandbox_behind(&one).await, world.sandbox_behind(&other).await);
        let both = json!({ "profile": "default", "source": [near.address, far.address] });
        let owner = one.session(both).await;
        let stranger = one.session(json!({ "profile": "default" })).await;
        let client = near.client(Way::Transparent);
        let connection = log_in(&client, "agent", owner.placeholder("db")).await.unwrap();
        let cancel = async |client: Client| {
            let stream = client.stream(URL).await.unwrap();
            connection.cancel_token().cancel_query_raw(stream, NoTls).await.unwrap();
        };
        // Only the first node has told anyone this address.
        let address = near.resolve("db.test").await[0];

        let (outcome, ()) = tokio::join!(connection.batch_execute("SELECT pg_sleep(600)"), async {
            until_running(world, 1).await;
            cancel(one.client(Way::Connect).session(&stranger)).await;
            one.audited(json!({ "cancel": true, "session": stranger.id, "code": null })).await;
            until_running(world, 1).await;
            cancel(far.client(Way::Transparent).at(address)).await;
        });
        assert_has(&error_of(outcome), "57014 ");
        other.audited(json!({ "kind": "postgres", "cancel": true, "session": owner.id })).await;
        assert_eq!(current_user(&connection).await, "agent");
    });
}

#[test]
fn a_query_is_cancelled_when_its_client_resets_the_connection() {
    in_world(async |world| {
        let rig = Rig::start(world, &[HOLDS, SERVICE].concat()).await;
        // With a zero linger time, closing the socket resets the connection.
        let address = rig.sandbox.resolve("db.test").await[0];
        let socket = rig.sandbox.connect((address, 5432)).await.unwrap();
        socket.set_zero_linger().unwrap();
        let mut settings = tokio_postgres::Config::new();
        settings.user("agent").password(rig.session.placeholder("db")).dbname("app");
        let (queries, connection) = settings.connect_raw(socket, NoTls).await.unwrap();
        tokio::select! {
            _ = connection => panic!("the connection ended"),
            _ = queries.batch_execute("SELECT pg_sleep(600)") => panic!("the query ended"),
            () = until_running(world, 1) => {}
        }
        until_running(world, 0).await;
    });
}
