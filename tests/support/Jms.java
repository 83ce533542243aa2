import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Collections;
import java.util.HashMap;
import java.util.Map;
import javax.jms.*;

/** JMS clients, driven by a line of JSON for each order and each answer. jms.py describes them. */
public class Jms {
    static class Order {
        String verb, client, url, user, password, name, kind, body, type, replyTo, correlationId, echo;
        boolean topic;
        int priority = Message.DEFAULT_PRIORITY;
        long ttl, patience;
        Map<String, Object> properties = Map.of();
    }

    static final Map<String, Connection> connections = new HashMap<>();

    public static void main(String[] args) throws Exception {
        Gson json = new GsonBuilder().serializeNulls().create();
        var orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = orders.readLine()) != null; ) {
            Object answer;
            Order order = json.fromJson(line, Order.class);
            try (Session session = connection(order).createSession(false, Session.AUTO_ACKNOWLEDGE)) {
                answer = carryOut(order, session);
            } catch (Exception error) {
                answer = Map.of("error", error.toString());
            }
            System.out.println(json.toJson(answer));
        }
        System.exit(0);
    }

    static Connection connection(Order order) throws JMSException {
        if (!connections.containsKey(order.client)) {
            ConnectionFactory factory = switch (order.client) {
                case "core" -> new org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory(order.url);
                case "qpid" -> new org.apache.qpid.jms.JmsConnectionFactory(order.url);
                default -> new org.apache.activemq.ActiveMQConnectionFactory(order.url);
            };
            Connection connection = factory.createConnection(order.user, order.password);
            connection.start();
            connections.put(order.client, connection);
        }
        return connections.get(order.client);
    }

    static Object carryOut(Order order, Session session) throws JMSException {
        Destination place = order.topic ? session.createTopic(order.name) : session.createQueue(order.name);
        if (order.verb.equals("receive") || order.verb.equals("respond")) {
            Message received = session.createConsumer(place).receive(order.patience);
            if (received != null && order.verb.equals("respond")) {
                Message reply = session.createTextMessage(order.body);
                boolean byId = order.echo.equals("JMSMessageID");
                reply.setJMSCorrelationID(byId ? received.getJMSMessageID() : received.getJMSCorrelationID());
                session.createProducer(received.getJMSReplyTo()).send(reply);
            }
            return describe(received);
        }
        Message message = build(order, session);
        boolean isTemporary = order.replyTo != null && order.replyTo.startsWith("temporary-");
        Destination replies = order.replyTo == null ? null : switch (order.replyTo) {
            case "temporary-queue" -> session.createTemporaryQueue();
            case "temporary-topic" -> session.createTemporaryTopic();
            default -> session.createQueue(order.replyTo);
        };
        message.setJMSReplyTo(replies);
        MessageConsumer inbox = order.verb.equals("request") ? session.createConsumer(replies) : null;
        session.createProducer(place).send(message, DeliveryMode.PERSISTENT, order.priority, order.ttl);
        var answer = new HashMap<String, Object>(Map.of("id", message.getJMSMessageID()));
        if (inbox != null) {
            answer.put("reply", describe(inbox.receive(order.patience)));
            inbox.close();
        }
        if (isTemporary && replies instanceof TemporaryQueue queue) {
            queue.delete();
        } else if (isTemporary && replies instanceof TemporaryTopic topic) {
            topic.delete();
        }
        return answer;
    }

    static Message build(Order order, Session session) throws JMSException {
        Message message;
        if (order.kind.equals("bytes")) {
            BytesMessage bytes = session.createBytesMessage();
            bytes.writeBytes(order.body.getBytes(StandardCharsets.UTF_8));
            message = bytes;
        } else if (order.kind.equals("map")) {
            MapMessage map = session.createMapMessage();
            map.setString("name", order.body);
            message = map;
        } else if (order.kind.equals("object")) {
            message = session.createObjectMessage(order.body);
        } else {
            message = session.createTextMessage(order.body);
        }
        for (var property : order.properties.entrySet()) {
            Object value = property.getValue();
            message.setObjectProperty(property.getKey(), value instanceof Double n ? (Object) n.intValue() : value);
        }
        if (order.type != null) {
            message.setJMSType(order.type);
        }
        if (order.correlationId != null) {
            message.setJMSCorrelationID(order.correlationId);
        }
        return message;
    }

    static Map<String, Object> describe(Message message) throws JMSException {
        if (message == null) {
            return null;
        }
        var found = new HashMap<String, Object>();
        if (message instanceof TextMessage text) {
            found.put("text", text.getText());
        } else if (message instanceof BytesMessage bytes) {
            byte[] body = new byte[(int) bytes.getBodyLength()];
            bytes.readBytes(body);
            found.put("bytes", new String(body, StandardCharsets.UTF_8));
        }
        var properties = new HashMap<String, Object>();
        for (Object name : Collections.list((java.util.Enumeration<?>) message.getPropertyNames())) {
            Object value = message.getObjectProperty((String) name);
            String type = value == null ? null : value.getClass().getSimpleName();
            properties.put((String) name, new String[] {type, String.valueOf(value)});
        }
        found.put("properties", properties);
        found.put("id", message.getJMSMessageID());
        found.put("correlationId", message.getJMSCorrelationID());
        found.put("type", message.getJMSType());
        found.put("priority", message.getJMSPriority());
        found.put("expiration", message.getJMSExpiration());
        found.put("repliesToTemporary", message.getJMSReplyTo() instanceof TemporaryQueue);
        return found;
    }
}
