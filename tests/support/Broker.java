import java.nio.file.Path;
import java.util.Map;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;
import org.apache.activemq.artemis.spi.core.security.ActiveMQBasicSecurityManager;

/** Runs Artemis until SIGTERM. The arguments are its broker.xml, and an admin's name and password. */
public class Broker {
    public static void main(String[] args) throws Exception {
        // This manager keeps its users in the journal, and management can add to them.
        var security = new ActiveMQBasicSecurityManager().init(Map.of(
            "bootstrapUser", args[1], "bootstrapPassword", args[2], "bootstrapRole", "admin"));
        var broker = new EmbeddedActiveMQ();
        broker.setConfigResourcePath(Path.of(args[0]).toUri().toString());
        broker.setSecurityManager(security);
        broker.start();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            try {
                broker.stop();
            } catch (Exception error) {
                error.printStackTrace();
            }
        }));
        Thread.currentThread().join();
    }
}
