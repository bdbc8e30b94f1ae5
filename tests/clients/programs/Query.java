import java.sql.DriverManager;
import java.sql.SQLException;

/** Queries, has a query cancelled, and is refused. The argument is added to the URL. */
class Query {
    public static void main(String[] arguments) throws Exception {
        String url = System.getenv("JDBC_DATABASE_URL") + arguments[0];
        try (var connection = DriverManager.getConnection(url)) {
            var statement = connection.createStatement();
            var rows = statement.executeQuery("SELECT user");
            rows.next();
            System.out.println(rows.getString(1));
            statement.setQueryTimeout(1);
            statement.execute("SELECT pg_sleep(60)");
        } catch (SQLException error) {
            System.out.println(error.getSQLState());
        }
        try {
            DriverManager.getConnection(url + "&password=wrong");
        } catch (SQLException error) {
            System.out.println(error.getMessage());
        }
    }
}
