import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.plugin.StatisticsBrokerPlugin;

/** Runs ActiveMQ Classic. The arguments are its connector's URL, and whether it schedules. */
public class Classic {
    public static void main(String[] args) throws Exception {
        var broker = new BrokerService();
        broker.setUseJmx(false);
        broker.setSchedulerSupport(Boolean.parseBoolean(args[1]));
        // It tells the tests how deep a queue is.
        broker.setPlugins(new BrokerPlugin[] {new StatisticsBrokerPlugin()});
        broker.addConnector(args[0]);
        broker.start();
        Thread.currentThread().join();
    }
}
